"""Describes a transducer's predictor and joint, and the rules of a search, to the plan and the kernels."""

from typing import NamedTuple

from ctckit.rnn.layer import Activations, Cell
from ctckit.runtime.arrays import Array, record

CONVOLUTION = Cell("convolution", gates=1, two_states=False, two_dz=False, peephole_rows=0)
LONGEST_CONTEXT = 8  # on a GPU, one block has a thread for each recent label of 32 sequences

# Where the search of one sequence stands. cuda/progress.cuh has the same record, and says what its fields mean.
PROGRESS = record(floats="score", integers="length frame on_frame count has_new_label padding")


class Network(NamedTuple):
    """The kinds and sizes of a transducer's layers, which are all that a plan depends on."""

    dtype: str
    cell: Cell  # LSTM, GRU or CONVOLUTION
    cell_activations: Activations
    peepholes: bool
    layers: int
    embedding_size: int
    context: int  # how many labels the predictor reads at a step; more than one only for a convolution
    groups: int  # of a convolution's channels
    units: int
    joint_size: int
    joint_activation: int  # its place in JOINT_ACTIVATIONS
    classes: int
    durations: tuple[int, ...]  # none for RNN-T

    @property
    def is_recurrent(self) -> bool:
        return self.cell != CONVOLUTION

    @property
    def outputs(self) -> int:
        """Counts the joint's rows: one for each class, and then one for each duration."""
        return self.classes + len(self.durations)

    @property
    def weight_count(self) -> int:
        """Counts the weights that each label is multiplied with."""
        inputs = self.context * self.embedding_size // self.groups + (self.layers - 1) * self.units
        hidden = self.layers * self.units if self.is_recurrent else 0
        return self.cell.gates * self.units * (inputs + hidden) + (self.units + self.outputs) * self.joint_size


class LayerWeights(NamedTuple):
    """One layer of the predictor, in torch's shapes. A convolution has only the first and the third."""

    input: Array
    hidden: Array = None
    input_bias: Array = None
    hidden_bias: Array = None
    peepholes: Array = None


class Weights(NamedTuple):
    """A network's dense arrays. A bias may be None."""

    embedding: Array
    layers: list[LayerWeights]
    projection: Array
    projection_bias: Array
    joint: Array
    joint_bias: Array


class Rules(NamedTuple):
    """What a search does with the joint's choices."""

    blank: int
    start: int  # the label that primes the predictor
    max_symbols: int
    # If set, every step is written down, blanks too, and ends where the next begins. The search stops after so many.
    most_steps: int | None = None


class State(NamedTuple):
    """What a search leaves behind, so that the next can go on with the frames that follow."""

    progress: Array  # (B,) PROGRESS records, as words
    recent: Array  # (B, context) labels, the latest last; -1 before the first
    cells: Array  # (B, layers, 2, units): h and c


class Found(NamedTuple):
    """The fields of `Tokens`, the log-probability of each sequence's path, and the state at its end."""

    ids: Array
    counts: Array
    starts: Array
    ends: Array
    confidences: Array
    scores: Array
    state: State
