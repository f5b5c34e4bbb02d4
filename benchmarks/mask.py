"""Masking of ragged batches, against masked_fill."""

import torch

import ctckit
from benchmarks import timing
from benchmarks.greedy import NAMES, problem, times


def tables(device):
    yield "Masking", (measure(name, device, inplace=False) for name in NAMES)
    yield "Masking in place", (measure(name, device, inplace=True) for name in NAMES)


def measure(name, device, inplace):
    x, lengths = problem(name, device)
    other = x.clone()

    def with_torch():
        padding = (torch.arange(len(x), device=device)[:, None] >= lengths)[..., None]
        return other.masked_fill_(padding, 0) if inplace else other.masked_fill(padding, 0)

    routes = [lambda: ctckit.sequence_mask(x, lengths, inplace=inplace), with_torch]
    timing.require(torch.equal(routes[0](), routes[1]()), f"the masks of {name} differ")
    own, peer = times(routes, device)
    kept = int(lengths.sum()) * x[0, 0].nbytes
    moved = x.nbytes - kept if inplace else x.nbytes + kept
    share = 100 * moved / own / timing.bytes_a_microsecond(device)
    return {"shape": name, "µs": own, "torch µs": peer, "torch ×": peer / own, "% of bandwidth": share}
