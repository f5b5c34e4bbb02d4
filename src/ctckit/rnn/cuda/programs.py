"""The recurrent layers' CUDA programs, and the constants that a layer compiles them with."""

import functools

from ctckit.rnn.cuda.division import Division
from ctckit.rnn.cuda.large import LargeDivision
from ctckit.rnn.cuda.wide import WideDivision
from ctckit.rnn.layer import Cell, Layer, Settings
from ctckit.runtime.cuda.program import Constants, Program

AnyDivision = Division | LargeDivision | WideDivision
_FILE_NAMES = {Division: "persistent", LargeDivision: "large", WideDivision: "wide"}

# All the programs share job.cuh. These are its fields that belong to one pass or to one kernel.
_OPTIONAL = """
    gates cells final_hidden final_cell
    d_final_hidden d_final_cell dz hidden_dz step_dz sums d_initial_hidden d_initial_cell d_vectors
    carried_output carried_initial source copy rows columns source_stride copy_stride copy_columns
    first_group mailboxes streams projection_weights second_projection_weights unprojected state_operands wide_operands
    counters step turn product carried projected projected_steps given_projected d_projected_output inputs
"""


@functools.cache
def program(name: str, cell: Cell) -> Program:
    """Returns the program in `NAME.cu`, with that cell's arithmetic."""
    return Program(__file__, f"{name}.cu", _OPTIONAL, CELL_FILE=f"rnn/cells/{cell.name}.cuh")


def constants(dtype: str, units: int, directions: int, peepholes: bool, settings: Settings) -> Constants:
    """Returns what every one of the programs must define."""
    named = {"dtype": dtype, "units": units, "directions": directions, "peepholes": peepholes}
    named["resets"] = settings.has_resets
    named |= settings.activations._asdict() | settings.cell._asdict()
    del named["name"]
    return tuple((name.upper(), value) for name, value in named.items())


def resident_program(layer: Layer, division: AnyDivision) -> tuple[Program, Constants]:
    """Returns the program that runs the whole recurrence with that division."""
    of_layer = constants(layer.dtype, layer.units, layer.directions, layer.peepholes, layer.settings)
    return program(_FILE_NAMES[type(division)], layer.cell), of_layer + division.constants
