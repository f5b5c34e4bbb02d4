"""How the address of lengths or labels tells a GPU's kernel their type. `Integers` in common.cuh reads it."""

from typing import Any


def int32_at(address: Any) -> Any:
    """Returns what stands in a job for int32 values at an address, which may be a symbol. A bare one means int64."""
    return address | 1
