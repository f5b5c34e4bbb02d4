"""Every CUDA kernel compiles with NVRTC for every architecture, and the hot ones keep to their registers."""

import itertools
import re
from pathlib import Path

import pytest
import torch

import ctckit
from ctckit.align import cuda as align
from ctckit.beam import cuda as beam
from ctckit.greedy import cuda as greedy
from ctckit.loss import cuda as loss
from ctckit.loss.options import Options
from ctckit.output_layer import cuda as output_layer
from ctckit.output_layer.options import Layer
from ctckit.rnn.cuda import paddle_step
from ctckit.rnn.cuda import programs as rnn
from ctckit.rnn.cuda.division import (
    HALVES,
    SCALED,
    SPLIT,
    TF32,
    THROUGH_L2,
    WITHIN_BLOCK,
    WITHIN_CLUSTER,
    Card,
    Division,
)
from ctckit.rnn.cuda.large import LargeDivision
from ctckit.rnn.cuda.wide import WideDivision
from ctckit.rnn.layer import CELLS, GRU, LSTM, Activations, Settings
from ctckit.runtime.arrays import FLOAT_BYTES
from ctckit.runtime.cuda.gpu import UPLOAD, UPLOAD_CONSTANTS
from ctckit.runtime.cuda.program import row_constants, row_reading
from ctckit.sequence import cuda as sequence
from ctckit.transducer import cuda as transducer
from ctckit.transducer_search import cuda as search
from ctckit.transducer_search.beam import cuda as search_beam
from ctckit.transducer_search.cuda import division as search_division
from ctckit.transducer_search.network import CONVOLUTION, Network
from tests.helpers import unavailable

CAPABILITIES = 75, 80, 90, 100, 120
READINGS = sorted({row_reading(classes) for classes in range(1, 2000)})


def variants(capability):
    """Every value of every constant. Each architecture pairs them differently."""
    turn = CAPABILITIES.index(capability)
    yield from ((UPLOAD, UPLOAD_CONSTANTS), (sequence.PROGRAM, ()))
    for index, dtype in enumerate(FLOAT_BYTES, turn):
        reading, activations = (
            READINGS[index % len(READINGS)],
            Activations(*[(index + role) % 6 for role in range(4)]),
        )
        yield (
            loss.PROGRAM,
            loss.constants(dtype, reading, Options(merge_repeated=index % 2 == 0, delay_penalty=index % 3 == 0)),
        )
        durations = [(), (0, 1, 2, 3, 4), (), tuple(range(9))][(index + turn) % 4]
        yield (
            transducer.PROGRAM,
            transducer.constants(dtype, [28, 100, 1025, 1152][index % 4], durations, index % 3 == 0 and not durations),
        )
        layer = Layer(dtype, 640, 1025, 0, index % 6 - 1, has_dropout=index % 2 == 0 and index % 6 > 0)
        yield output_layer.PROGRAM, output_layer.constants(layer)
        if capability == 90 and FLOAT_BYTES[dtype] == 2:
            yield output_layer.FUSED, output_layer.fused_constants(layer._replace(activation=index % 2 - 1))
        yield align.PROGRAM, align.constants(dtype, reading)
        yield from ((each.PROGRAM, row_constants(dtype, reading)) for each in (greedy, beam))
        yield paddle_step.PROGRAM, paddle_step.constants(dtype, activations)
        cell = CELLS[(index // 2 + turn) % len(CELLS)]
        peepholes = index % 2 == 0 and cell.peephole_rows > 0
        layer = rnn.constants(
            dtype, 100, 1 + index % 2, peepholes, Settings(activations, False, cell=cell, has_resets=index < 3)
        )
        yield from ((rnn.program(name, cell), layer) for name in ("stepwise", "one_step", "totals"))
    tiers = [(WITHIN_BLOCK, 1, 64, 8), (THROUGH_L2, 7, 16, 16)] + [(WITHIN_CLUSTER, 4, 32, 8)] * (capability >= 90)
    formats = [("float16", HALVES), ("float32", SPLIT), ("bfloat16", SCALED)]
    formats += [("bfloat16", HALVES), ("float32", TF32), ("float32", SCALED)] * (capability >= 80)
    card = Card(capability, 40, 48 << 10, 8, 4 << 20)
    for index, (dtype, operands) in enumerate(formats, turn):
        streamed = [(THROUGH_L2, 10, 32, 8)] * (operands == SPLIT)
        for tier, cell in itertools.product([tiers[index % len(tiers)], *streamed], CELLS):
            settings = Settings(Activations(), False, cell=cell, has_resets=index % 2 == 0)
            layer = rnn.constants(dtype, tier[1] * tier[2] - 12, 2, cell.peephole_rows > 0, settings)
            for division in (Division(backward, operands, *tier, card, cell.gates) for backward in (False, True)):
                yield rnn.program("persistent", cell), layer + division.constants
    yield from searches(capability, turn)
    if capability == 90:
        yield from wide_layers()
        yield from large_layers()


def wide_layers():
    card = Card(90, 132, 227 << 10, 8, 50 << 20)
    for cell, dtype, units, projection, tiles in (
        (LSTM, "float16", 1024, 0, 2),
        (LSTM, "bfloat16", 2048, 512, 2),
        (LSTM, "float32", 2048, 512, 1),
        (GRU, "float16", 1024, 0, 2),
    ):
        layer = rnn.constants(dtype, units, 2, cell == LSTM, Settings(Activations(), False, cell=cell, has_resets=True))
        for backward in (False, True):
            divided = WideDivision(backward, tiles, units, projection, cell.gates, FLOAT_BYTES[dtype], card)
            yield rnn.program("wide", cell), layer + divided.constants


def large_layers():
    """The divisions of published models, whose weights leave the fewest registers."""
    card = Card(90, 132, 227 << 10, 8, 50 << 20)
    for cell, dtype, units, projection, *shape in (
        (LSTM, "bfloat16", 2048, 512, 2, 64, 16),
        (LSTM, "float16", 1024, 0, 2, 32, 16),
        (LSTM, "float16", 1500, 0, 3, 16, 24),
        (GRU, "float16", 384, 0, 3, 48, 32),
    ):
        layer = rnn.constants(dtype, units, 2, False, Settings(Activations(), False, cell=cell, has_resets=True))
        for backward in (False, True):
            divided = LargeDivision(backward, *shape, units, projection, cell.gates, card)
            yield rnn.program("large", cell), layer + divided.constants


def searches(capability, turn):
    """One kind of predictor for each architecture, at Parakeet's size."""
    cell = [*CELLS, CONVOLUTION][turn % (len(CELLS) + 1)]
    layers, context = (1, 2) if cell == CONVOLUTION else (2, 1)
    dtype, durations = ["bfloat16", "float16", "bfloat16", "float32", "float16"][turn], (0, 1, 2) * (turn % 2 == 0)
    network = Network(dtype, cell, Activations(), False, layers, 640, context, 1, 640, 640, turn, 1025, durations)
    card = Card(capability, 132 if capability >= 90 else 80, (227 if capability == 90 else 64) << 10, 8, 40 << 20)
    tilings = search_division.tilings([1, 32][turn % 2], bool(durations))
    divided = next(filter(None, (search_division.quickest(network, card, tiling) for tiling in tilings)))
    yield search.program("alone", cell), search.constants(network)
    yield search.program("pipeline", cell), search.constants(network) + divided.constants
    yield search_beam.program(cell), search.constants(network)


@pytest.fixture
def nvrtc():
    try:
        from ctckit.runtime.cuda import nvrtc
    except ImportError:
        unavailable("needs cuda-bindings and NVRTC")
    return nvrtc


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_compiles(nvrtc, capability):
    compiled = set()
    for program, constants in variants(capability):
        code, log = nvrtc.compile_program(program, constants, capability)
        assert code.startswith(b"\x7fELF") and "warning" not in log and "Performance Loss" not in log, log
        spills = [int(count) for count in re.findall(r"(\d+) bytes spill stores", log)]
        assert spills or torch.cuda.is_available()  # beside a driver, NVRTC answers from its own cache with no log
        assert max(spills, default=0) <= 64 or ("DTYPE", "float64") in constants, (
            program.path,
            constants,
            log,
        )
        compiled.add(program.path)
    only_for_hopper = output_layer.FUSED, rnn.program("wide", LSTM), rnn.program("large", LSTM)
    compiled |= {program.path for program in only_for_hopper}
    assert compiled == set(Path(ctckit.__file__).parent.rglob("*.cu"))


def test_an_empty_log_overwrites_nothing_of_pythons(nvrtc, monkeypatch):
    monkeypatch.setattr(nvrtc, "_options", lambda *_: ["--std=c++17", "--gpu-architecture=sm_80", "-DCAPACITY=1"])
    assert nvrtc.compile_program(UPLOAD, (), 80)[1] == ""
    assert [chr(code).encode("latin-1")[0] for code in range(256)] == list(
        range(256)
    )  # these objects are shared by all
