"""Large results on the CPU are marked for huge pages, which the system's own table of mappings shows."""

import re
from pathlib import Path

import pytest
import torch

import ctckit

pytestmark = pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs huge pages")


def is_marked(tensor):
    middle, table = tensor.data_ptr() + tensor.nbytes // 2, Path("/proc/self/smaps").read_text(errors="replace")
    mappings = re.findall(r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$", table, re.M | re.S)
    return next("hg" in flags.split() for start, end, flags in mappings if int(start, 16) <= middle < int(end, 16))


def test_a_gradient_and_a_masked_copy():
    logits = torch.zeros(10, 1, 1 << 20)  # large enough for a mapping of its own
    assert is_marked(ctckit.ctc_loss_and_grad(logits, [[1]])[1]) and is_marked(ctckit.sequence_mask(logits, [3]))
