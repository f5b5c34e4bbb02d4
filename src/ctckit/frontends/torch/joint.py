"""The transducer loss of a joint network. Its logits are made a tile at a time, and again for the gradient."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ctckit.frontends.torch import operators
from ctckit.frontends.torch.devices import NAMES, device_of
from ctckit.frontends.torch.gate import Context, dense
from ctckit.frontends.torch.transducer import LABELLING, OPTIONS, outputs
from ctckit.lattice.targets import Labelling
from ctckit.runtime import checks
from ctckit.runtime.sizes import ceil_div, round_up
from ctckit.sequence import sequence_mask
from ctckit.transducer import plan
from ctckit.transducer.options import Options

# A tile's hidden values and logits take about this part of the batch's, within these bounds. Smaller tiles would leave
# a GPU waiting for the host, and on a CPU larger ones only miss the cache.
PARTS = 8
TILE_BYTES = {"cuda": (64 << 20, 512 << 20), "cpu": (16 << 20, 16 << 20)}
_NAMES = "encoder", "predictor", "weight", "bias"
_ACTIVATIONS = {
    "tanh": (torch.tanh_, lambda slope, value: torch.ops.aten.tanh_backward(slope, value, grad_input=value)),
    "relu": (torch.relu_, lambda slope, value: torch.ops.aten.threshold_backward(slope, value, 0, grad_input=value)),
}
_ROWS_ALIGNED = 8  # tensor cores need this of a product's width
Tile = tuple[slice, slice, slice]  # of sequences, frames and columns


def joint_transducer_loss(given: Sequence[Any], activation: str, labelling: Labelling, options: Options) -> Tensor:
    tensors, kind = list(given), given[0].device.type
    if tensors[3] is None and isinstance(tensors[2], Tensor):
        tensors[3] = tensors[2].new_zeros(tensors[2].shape[:1])
    for name, tensor in zip(_NAMES, tensors, strict=True):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a torch tensor, not {type(tensor).__name__}")
        dense(name, tensor)
    if kind != "meta" and torch.is_autocast_enabled(kind):
        narrow = torch.get_autocast_dtype(kind)
        tensors = [t.to(narrow) if t.is_floating_point() and t.dtype != torch.float64 else t for t in tensors]
    return _loss(*tensors, activation, *operators.as_tensors(labelling), *options)[0]


def _logits_shape(tensors: Sequence[Tensor], activation: str, options: Options) -> tuple[int, int, int, int]:
    (encoder, predictor, weight, bias), extra = tensors, len(options.durations)
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation must be 'tanh' or 'relu', not {activation!r}")
    checks.check_floats("encoder", NAMES[encoder.dtype])
    for name, tensor in zip(_NAMES, tensors, strict=True):
        if (tensor.dtype, tensor.device) != (encoder.dtype, encoder.device):
            found, wanted = (f"{each.dtype} on {each.device}" for each in (tensor, encoder))
            raise ValueError(f"{name} is {found}, but encoder is {wanted}")
    if encoder.dim() != 3:
        raise ValueError(f"encoder must be shaped (B, T, J), not {tuple(encoder.shape)}")
    sequences, frames, units = encoder.shape
    if predictor.dim() != 3 or predictor.shape[::2] != (sequences, units) or predictor.shape[1] == 0:
        raise ValueError(f"predictor must be shaped ({sequences}, U + 1, {units}), not {tuple(predictor.shape)}")
    if weight.dim() != 2 or weight.shape[1] != units or weight.shape[0] <= extra:
        raise ValueError(f"weight must be shaped (C + {extra} durations, {units}), not {tuple(weight.shape)}")
    if bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must be shaped ({weight.shape[0]},), not {tuple(bias.shape)}")
    return sequences, frames, predictor.shape[1], weight.shape[0] - extra


class _Joint:
    def __init__(self, *arguments: Any) -> None:
        """The forward operator's."""
        (encoder, predictor, weight, bias, activation), options = arguments[:5], Options(*arguments[8:])
        shape = _logits_shape(arguments[:4], activation, options)
        self.call = plan.Call(device_of(encoder), shape, NAMES[encoder.dtype], options)
        self.call.read(Labelling(*arguments[5:8]))
        self.activate, self.differentiate = _ACTIVATIONS[activation]
        self.lengths = self.call.held["input_lengths"], self.call.held["target_lengths"]
        # Padding has no gradient, but a NaN there would still reach the weight's as 0 * NaN.
        self.encoder, self.predictor = map(_masked, (encoder, predictor), self.lengths, (0, 1))
        spare = round_up(len(weight), _ROWS_ALIGNED) - len(weight)
        self.weight, self.bias = functional.pad(weight, (0, 0, 0, spare)), functional.pad(bias, (0, spare))

    def tiles(self) -> Iterator[Tile]:
        """Whole sequences if they fit. Padding is left out where the host knows of it."""
        (sequences, frames, columns, _), (fewest, most) = self.call.shape, TILE_BYTES[self.weight.device.type]
        frame_bytes = columns * sum(self.weight.shape) * self.weight.itemsize
        room = max(min(max(sequences * frames * frame_bytes // PARTS, fewest), most) // frame_bytes, 1)
        together, run = max(room // max(frames, 1), 1), ceil_div(frames, max(ceil_div(frames, room), 1))
        for first in range(0, sequences, together):
            some = slice(first, first + together)
            used, labels = (
                int(lengths[some].max()) if isinstance(lengths, np.ndarray) else limit
                for lengths, limit in zip(self.lengths, (frames, columns - 1), strict=True)
            )
            for start in range(0, max(used, 1), max(run, 1)):
                yield some, slice(start, min(start + run, used)), slice(0, labels + 1)

    def logits(self, tile: Tile) -> tuple[Tensor, Tensor]:
        """With the hidden values that they come from."""
        sequences, frames, columns = tile
        hidden = self.activate(self.encoder[sequences, frames, None] + self.predictor[sequences, None, columns])
        return functional.linear(hidden, self.weight, self.bias), hidden

    def loss(self) -> tuple[Tensor, Tensor]:
        call, saved = self.call, self.call.new_saved()
        for tile in self.tiles():
            view = call.device.view(self.logits(tile)[0])
            durations = view._replace(address=view.address + call.kind.classes * self.weight.itemsize)
            call.read_tile(saved, [view, durations], (tile[0].start, tile[1].start))
            del view, durations  # before the next are made
        return call.loss_of_tiles(saved), saved

    def gradients(self, saved: Tensor, upstream: Tensor) -> list[Tensor]:
        """Summed over the tiles in float32 or more."""
        real = upstream.dtype
        totals = [torch.zeros_like(each, dtype=real) for each in (self.encoder, self.predictor, self.weight, self.bias)]
        for tile in self.tiles():
            (sequences, frames, columns), (slopes, hidden) = tile, self.logits(tile)
            self.call.gradients(saved, self.call.device.view(slopes), upstream, (sequences.start, frames.start))
            rows = slopes.flatten(0, 2)
            totals[2].add_(rows.T @ hidden.flatten(0, 2))
            totals[3].add_(rows.sum(0, dtype=real))
            self.differentiate(slopes @ self.weight, hidden)
            totals[0][sequences, frames] = hidden.sum(2)
            totals[1][sequences, columns].add_(hidden.sum(1, dtype=real))
            del slopes, hidden, rows
        return totals


def _masked(values: Tensor, lengths: Any, more: int) -> Tensor:
    if lengths is None:
        return values.contiguous()
    return sequence_mask(values, lengths + more if more else lengths, batch_first=True).contiguous()


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    with torch.autocast(arguments[0].device.type, enabled=False):
        return _Joint(*arguments).loss()


def _forward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    encoder, options = arguments[0], Options(*arguments[8:])
    shape = _logits_shape(arguments[:4], arguments[4], options)
    return tuple(operators.fakes(encoder, outputs(encoder, shape, options)).values())


def _backward(upstream: Tensor, saved: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    with torch.autocast(upstream.device.type, enabled=False):
        joint, encoder = _Joint(*arguments), arguments[0]
        wanted = outputs(encoder, joint.call.shape, joint.call.options)
        kept = operators.fitting("saved", saved, wanted["saved"], encoder)
        totals = joint.gradients(kept, operators.fitting("upstream", upstream, wanted["result"], encoder))
        return tuple([total[: len(each)].to(each.dtype) for total, each in zip(totals, arguments[:4], strict=True)])


def _setup_context(ctx: Context, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    ctx.activation, ctx.options = inputs[4], inputs[8:]
    ctx.save_for_backward(output[1], *inputs[:4], *inputs[5:8])


def _input_gradients(ctx: Context, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    found = _gradients(upstream, *saved[:5], ctx.activation, *saved[5:], *ctx.options)
    return *found, *itertools.repeat(None, len(ctx.needs_input_grad) - len(found))


_ARGUMENTS = f"Tensor encoder, Tensor predictor, Tensor weight, Tensor bias, str activation, {LABELLING}, {OPTIONS}"
_loss = operators.define(
    f"joint_transducer_loss({_ARGUMENTS}) -> (Tensor, Tensor)",
    _forward,
    _forward_shapes,
    operators.Gradient(_setup_context, _input_gradients),
)
_gradients = operators.define(
    f"joint_transducer_loss_backward(Tensor upstream, Tensor saved, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    lambda upstream, saved, *arguments: tuple([each.new_empty(each.shape) for each in arguments[:4]]),
    operators.no_second_derivative("joint_transducer_loss"),
)
