"""The sequence functions against MXNet's recorded outputs and the references."""

import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from ctckit import sequence_last, sequence_mask, sequence_reverse
from ctckit.sequence import cuda, reference
from tests.helpers import FLOATS, array

PAIRS = [
    (sequence_mask, reference.mask),
    (sequence_last, reference.last),
    (sequence_reverse, reference.reverse),
]
FUNCTIONS = [function for function, _ in PAIRS]


@pytest.mark.parametrize("function, definition", PAIRS)
@pytest.mark.parametrize("dtype", [*FLOATS, torch.bool, torch.int8, torch.int64], ids=str)
@pytest.mark.parametrize("row", [(), (3,), (2, 8), (4099,)])  # each width of unit, and more than one tile
def test_dtypes_and_layouts(on, function, definition, dtype, row):
    x, lengths = (9 * torch.randn(6, 5, *row)).to(dtype), [6, 0, 1, 3, 5]
    want = definition(array(x), lengths)
    sliced = on.put(torch.zeros(13, 6, *row), dtype)[1::2, 1:].copy_(x)
    scattered = on.put(torch.zeros(6, 5, *row, 2), dtype)[..., 1].copy_(x)
    for view in (on.put(x), sliced, scattered):
        assert_array_equal(array(function(view, on.put(lengths))), want)
    result = function(on.put(x.transpose(0, 1).contiguous()), lengths, batch_first=True)
    assert_array_equal(array(result if function is sequence_last else result.transpose(0, 1)), want)


@pytest.mark.parametrize("function, definition", PAIRS)
def test_enough_rows_for_several_threads(function, definition):
    rng = np.random.default_rng(0)
    x, lengths = rng.standard_normal((300, 37, 101)), rng.integers(0, 301, 37)
    assert_array_equal(function(x, lengths), definition(x, lengths))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("value", [0, -0.0, 0.1, -math.inf, math.nan])
def test_mask_selects_and_never_multiplies(on, dtype, value):
    x = on.put([[1, 2, math.nan, math.inf]], dtype)
    got = array(sequence_mask(x, [2], value, batch_first=True))
    want = array(torch.tensor([[1, 2, value, value]], dtype=torch.float64).to(dtype))
    assert_array_equal(got, want)
    assert math.isnan(value) or np.signbit(got[0, 3]) == np.signbit(value)


def test_in_place(on):
    whole = on.put(torch.ones(4, 3, 6))
    for view in (whole[..., :2], whole[..., 2::2], whole.cpu().numpy()[..., 3:4]):
        assert sequence_mask(view, [4, 0, 2], 7, inplace=True) is view
        assert_array_equal(view.tolist(), reference.mask(np.ones(view.shape), [4, 0, 2], 7))
    assert (whole[..., 5] == 1).all()


def test_in_place_on_many_long_rows(on, tune):
    tune(cuda, "_ROWS_TO_FILL_A_GPU", 1)
    x, lengths = torch.randn(5, 3, 4099), [5, 0, 2]
    assert_array_equal(array(sequence_mask(on.put(x), lengths, 7, inplace=True)), reference.mask(array(x), lengths, 7))


def test_in_place_under_autograd(on):
    x = on.put(torch.ones(3, 2), grad=True)
    sequence_mask(2 * x, [3, 1], inplace=True).sum().backward()
    assert x.grad.tolist() == [[2, 2], [2, 0], [2, 0]]
    with pytest.raises(ValueError, match="leaf"):
        sequence_mask(x, [3, 1], inplace=True)
    assert (x == 1).all()
    factor = on.put(torch.ones(3, 2))
    product = (x * factor).sum()
    sequence_mask(factor, [3, 1], inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("batch_first", [False, True])
def test_first_and_second_derivatives(on, function, batch_first):
    x = on.put(torch.randn(3, 3, 2), torch.float64, grad=True)
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda x: function(x, [3, 0, 2], batch_first=batch_first), x)


@pytest.mark.parametrize("function", [*FUNCTIONS, lambda x, n: sequence_mask(2 * x, n, -1.5, inplace=True)])
def test_compiled_and_transformed(on_hardware, function):
    def total(x):
        return function(x, lengths).sin().sum()

    torch.compiler.reset()
    x, lengths = on_hardware.put(torch.randn(5, 3, 2), grad=True), on_hardware.put([5, 0, 2])
    want = torch.autograd.grad(total(x), x)[0]
    compiled = torch.compile(total, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(torch.autograd.grad(compiled(x), x)[0], want)
    assert torch.equal(torch.func.grad(total)(x), want)


@pytest.mark.parametrize("function, definition", PAIRS)
def test_lengths_on_the_gpu_are_clamped(on_gpu, function, definition):
    x = torch.randn(4, 3, 2)
    assert_array_equal(array(function(on_gpu.put(x), on_gpu.put([9, -2, 2**40]))), definition(array(x), [4, 0, 4]))


def test_empty_axes(on):
    assert sequence_last(on.put(torch.zeros(0, 2, 1))).tolist() == [[0], [0]]
    for shape in ((0, 2, 3), (3, 0, 2), (3, 2, 0)):
        assert sequence_reverse(on.put(torch.zeros(shape))).shape == shape


@pytest.mark.parametrize(
    "x, options, error, message",
    [
        (np.zeros((3, 2)), {"lengths": [3, 4]}, ValueError, "lengths of sequence 1 is 4"),
        (np.zeros(3), {}, ValueError, "a time axis and a batch axis"),
        (np.zeros((3, 2), complex), {}, TypeError, "real numbers"),
        (np.zeros((3, 2), object), {}, TypeError, "real numbers"),
        (np.zeros((3, 2), np.uint8), {"value": -1}, ValueError, "uint8 cannot hold"),
        (np.zeros((3, 2), int), {"value": -math.inf}, ValueError, "int64 cannot hold"),
        (np.zeros((3, 2)), {"value": "0"}, TypeError, "value must be a number"),
        (np.broadcast_to(0.0, (3, 2)), {"inplace": True}, ValueError, "read-only"),
        (torch.zeros(1, 2).expand(3, 2), {"inplace": True}, ValueError, "share memory"),
        ([[1, 2]], {"inplace": True}, TypeError, "inplace needs"),
    ],
)
def test_bad_arguments(x, options, error, message):
    with pytest.raises(error, match=message):
        sequence_mask(x, **{"lengths": [1, 1], **options})
