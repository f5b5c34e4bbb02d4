"""Launches the sequence functions' OpenCL kernel."""

import math

from ctckit.runtime.devices import Device
from ctckit.runtime.opencl.device import Fields, OpenClDevice, Program
from ctckit.runtime.sizes import ceil_div

PROGRAM = Program(__file__, "sequence.cl")
_UNITS = {1: "char", 2: "short", 4: "int", 8: "long", 16: "long2"}
_STRIDES = [f"{side}_{axis}_stride" for side in ("source", "result") for axis in ("step", "sequence")]


def move(device: Device, job: Fields) -> None:
    assert isinstance(device, OpenClDevice)
    unit = math.gcd(16, job["row_size"], job["source"].offset, job["result"].offset, *[job[name] for name in _STRIDES])
    units, unroll = job["row_size"] // unit, 16 if unit < 4 else 8  # narrow loads need more of them in flight
    lanes = min(1 << (max(min(units, 32), ceil_div(units, unroll)) - 1).bit_length(), device.items)
    tiles = ceil_div(units, lanes * unroll)
    groups = ceil_div(job["result_steps"] * job["sequences"], device.items // lanes) * tiles
    constants = ("STORED", _UNITS[unit]), ("FLOAT_BITS", 0), ("UNROLL", unroll)
    device.launch(PROGRAM, constants, "move_rows", groups, {**job, "row_lanes": lanes, "row_tiles": tiles})
