"""Launches the sequence functions' OpenCL kernel."""

import math

from ctckit.runtime.devices import Device
from ctckit.runtime.opencl.device import Fields, OpenClDevice, Program
from ctckit.runtime.sizes import ceil_div

PROGRAM = Program(__file__, "sequence.cl")
_UNITS = {1: "char", 2: "short", 4: "int", 8: "long", 16: "long2"}
_STRIDES = [f"{side}_{axis}_stride" for side in ("source", "result") for axis in ("step", "sequence")]


def move(device: Device, job: Fields) -> None:
    """Moves the rows, in the widest units that all sizes and addresses are a multiple of."""
    assert isinstance(device, OpenClDevice)
    strides = [job[name] for name in _STRIDES]
    unit = math.gcd(16, job["row_size"], job["source"].offset, job["result"].offset, *strides)
    units = job["row_size"] // unit
    unroll = 16 if unit < 4 else 8  # narrow loads need more of them in flight
    needed = max(min(units, 32), ceil_div(units, unroll))
    power_of_two = 1 << (needed - 1).bit_length()
    lanes = min(power_of_two, device.items)
    tiles = ceil_div(units, lanes * unroll)
    groups = ceil_div(job["result_steps"] * job["sequences"], device.items // lanes) * tiles
    constants = ("STORED", _UNITS[unit]), ("FLOAT_BITS", 0), ("UNROLL", unroll)
    device.launch(PROGRAM, constants, "move_rows", groups, {**job, "row_lanes": lanes, "row_tiles": tiles})
