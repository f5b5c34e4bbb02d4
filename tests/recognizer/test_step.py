"""The training step, which a GPU replays from graphs."""

import copy

import pytest
import torch

from ctckit.recognizer.models.network import Architecture, Network
from ctckit.recognizer.training.step import TrainingStep
from tests.helpers import relative_error


@pytest.mark.parametrize("mixed", [False, True])
def test_replayed_steps_equal_plain_ones(on_cuda, mixed):
    network = Network(Architecture(), 9).to(on_cuda.device)
    replayed, plain = TrainingStep(network, 0.05, mixed), TrainingStep(copy.deepcopy(network), 0.05, mixed)
    plain._graphed = False
    for index in range(12):
        width = (64, 128)[index % 2]
        ink, frames = on_cuda.put(torch.rand(3, width, 40)), torch.randint(8, width // 4 + 1, (3,))
        batch = ink, frames, [torch.randint(1, 9, (count,)).tolist() for count in (3, 1, 2)], 1e-4 * index
        for got, want in zip(replayed(*batch), plain(*batch), strict=True):
            assert relative_error(got, want) < (3e-2 if mixed else 1e-2)
    assert len(replayed._graphs) == 2 and not plain._graphs
