"""The short cut for the usual call gives the general path's bits, and leaves it every mistake."""

import pytest
import torch

import ctckit
from ctckit.frontends.torch import loss
from ctckit.lattice import targets as reader
from tests.helpers import same_bits
from tests.loss.cases import ragged
from tests.transducer import cases


@pytest.fixture(params=["host", "device", "int32 labels", "int32"])
def placed(request, on, monkeypatch):
    """A case's arguments, with the lengths on either side. The last says whether each call took the short cut."""
    narrow = torch.int32 if on.gpu else torch.int64  # only a GPU's int32 take the short cut

    def place(case):
        (logits, targets, *lengths), taken, read_usual = case.on(on, grad=True), [], reader._read_dense
        targets = targets.to(narrow) if "int32" in request.param else targets
        lengths = [each.to(narrow) if request.param == "int32" else each for each in lengths]
        if request.param in ("host", "int32 labels"):
            lengths = [each.cpu() for each in lengths]
            if on.name == "shim":
                monkeypatch.setattr(loss.device_of(logits), "holds", lambda values: values is targets)
        monkeypatch.setattr(reader, "_read_dense", lambda *given: taken.append(read_usual(*given)) or taken[-1])
        return logits, targets, *lengths, taken

    return place


@pytest.fixture
def arguments(placed):
    return placed(ragged(12, 5, 7, 4))


@pytest.mark.parametrize("blank", [0, -1])
def test_a_transducer_has_the_general_paths_bits(placed, blank):
    logits, *integers, taken = placed(cases.ragged(3, 9, 4, 6, blank=blank))

    def results(*integers):
        losses = ctckit.transducer_loss(logits, *integers, blank, "none")
        return losses, torch.autograd.grad(losses.square().sum(), logits)[0]

    got = results(*integers)
    assert taken[0] is not None
    assert all(map(same_bits, got, results(*[each.tolist() for each in integers])))


def test_a_target_longer_than_a_transducers_logits(placed, on):
    logits, *integers, _ = placed(cases.ragged(3, 9, 4, 6))
    if on.gpu and loss.device_of(logits).holds(integers[2]):
        losses = ctckit.transducer_loss(logits[:, :, :-1], *integers, reduction="none")
        assert losses.isnan().tolist() == (integers[2] == 4).tolist()
    else:
        with pytest.raises(ValueError, match="sequence 0 has 4 labels"):
            ctckit.transducer_loss(logits[:, :, :-1], *integers)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("create_graph", [False, True])
def test_same_bits_as_the_general_path(arguments, batch_first, create_graph):
    logits, *integers, taken = arguments

    def results(*integers):
        losses = ctckit.ctc_loss(logits.transpose(0, int(batch_first)), *integers, 0, "none", batch_first=batch_first)
        return losses, torch.autograd.grad(losses.square().sum(), logits, create_graph=create_graph)[0]

    got = results(*integers)
    assert taken[0] is not None
    assert all(map(same_bits, got, results(*[each.tolist() for each in integers])))


@pytest.mark.parametrize("index, value", [(0, 0), (0, 7), (0, -1), (1, 13), (1, -1), (1, 2**32), (2, 5), (2, -1)])
def test_a_bad_value_is_never_computed_with(arguments, on, index, value):
    logits, *integers, _ = arguments
    integers[index][-1] = min(value, torch.iinfo(integers[index].dtype).max)
    if on.gpu and loss.device_of(logits).holds(integers[index]):
        assert ctckit.ctc_loss(logits, *integers, reduction="none").isnan().tolist() == [False] * 4 + [True]
    else:
        with pytest.raises(ValueError, match="sequence 4"):
            ctckit.ctc_loss(logits, *integers)


@pytest.mark.parametrize("index", range(3))
def test_too_few_rows_are_refused(arguments, index):
    logits, *integers, _ = arguments
    integers[index] = integers[index][:-1]
    with pytest.raises(ValueError, match=r"must (have one entry|be shaped)"):
        ctckit.ctc_loss(logits, *integers)


def test_host_lengths_may_change_before_the_backward_pass(on_hardware):
    logits, targets, *lengths = ragged(12, 5, 7, 4).on(on_hardware, grad=True)
    lengths = [each.cpu() for each in lengths]
    want, result = (
        ctckit.ctc_loss_and_grad(logits, targets, *lengths)[1],
        ctckit.ctc_loss(logits, targets, *lengths, 0, "sum"),
    )
    for each in lengths:
        each.fill_(1)
    assert all(same_bits(torch.autograd.grad(result, logits, None, True, graph)[0], want) for graph in (False, True))
