"""The training step, which a GPU replays from graphs."""

import copy

import pytest
import torch

from ctckit.recognizer.models.network import Architecture, Network
from ctckit.recognizer.training import step
from ctckit.recognizer.training.step import TrainingStep
from tests.helpers import relative_error


@pytest.mark.parametrize("mixed", [None, torch.bfloat16, torch.float16], ids=str)
def test_replayed_steps_equal_plain_ones(on_cuda, monkeypatch, mixed):
    monkeypatch.setattr(step, "half_type", lambda device: mixed)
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


def test_float16_skips_steps_that_overflow_and_keeps_its_scale(on_hardware, monkeypatch):
    monkeypatch.setattr(step, "half_type", lambda device: torch.float16)
    network = Network(Architecture(), 9).to(on_hardware.device)
    before, first = copy.deepcopy(network), TrainingStep(network, 0.05, True)
    batch = on_hardware.put(torch.rand(1, 16, 40)), torch.tensor([4]), [[1, 2]], 1e-3
    first.restore({"loss_scale": torch.tensor(2.0**40)})
    first(*batch)
    assert all(map(torch.equal, network.parameters(), before.parameters()))
    second = TrainingStep(network, 0.05, True)
    second.restore(first.moments())
    assert second.moments()["loss_scale"] == 2.0**39

    # With a scale that fits, the optimiser sees float32's gradient.
    second.restore({"loss_scale": torch.tensor(16.0)})
    plain = TrainingStep(copy.deepcopy(network), 0.05)
    means = []
    for each in (second, plain):
        torch.manual_seed(0)
        each(*batch)
        means.append(torch.cat([value.flatten() for name, value in each.moments().items() if name.endswith("avg")]))
    assert relative_error(*means) < 0.1
