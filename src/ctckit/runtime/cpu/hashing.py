"""Hashing for kernels' open-addressed tables. Saved language models depend on these exact functions."""

from ctckit.runtime.cpu.kernel import inline

SEED = 0x243F6A8885A308D3
_MULTIPLIER = 0x2545F4914F6CDD1D


@inline
def mixed(digest: int, value: int) -> int:
    """Returns the digest of a sequence that has gained one more value."""
    product = (digest ^ value) * _MULTIPLIER
    return product ^ ((product >> 29) & 0x7FFFFFFFF)


@inline
def home_slot(digest: int, slots: int) -> int:
    """Returns where the search starts, in a table of under 2^31 slots."""
    return ((((digest * _MULTIPLIER) >> 32) & 0xFFFFFFFF) * slots) >> 32


@inline
def next_slot(slot: int, slots: int) -> int:
    return slot + 1 if slot + 1 < slots else 0
