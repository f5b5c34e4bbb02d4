import numpy as np
import pytest
import torch

from ctckit.compat.warpctc import CTCLoss
from tests.compat.replay import replay
from tests.helpers import each_vector


@each_vector("warpctc_loss", quirks="warpctc")
def test_loss(on, case):
    replay(on, case, CTCLoss(**case["attrs"]), ["loss"], {})


def test_is_a_module_and_answers_on_the_cpu(on):
    criterion = torch.nn.ModuleList([CTCLoss(length_average=True)]).to(on.device)[0]
    loss = criterion(on.put(torch.zeros(2, 2, 3)), torch.IntTensor([]), [0, 0], [0, 0])
    assert loss.is_cpu and loss.tolist() == [0]


@pytest.mark.parametrize(
    "labels, act_lens, label_lens, message",
    [
        ([[1], [1]], [2, 2], [1, 1], "labels must have one axis"),
        ([1, 1], [2, 3], [1, 1], "act_lens of sequence 1 is 3"),
        ([1, 1, 1], [2, 2], [1, 1], "label_lens add up to 2, but labels holds 3"),
        ([1, 0], [2, 2], [1, 1], "labels of sequence 1: .* the blank"),
    ],
)
def test_a_mistake_says_what_was_expected(labels, act_lens, label_lens, message):
    with pytest.raises(ValueError, match=message):
        CTCLoss()(np.zeros((2, 2, 3)), labels, act_lens, label_lens)
