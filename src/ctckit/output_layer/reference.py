"""The definition of dropout's mask: a hash of the seed, the node and the unit, so that it can be drawn again."""

import numpy as np

GOLDEN = 0x9E3779B9
FIRST_MIXER = 0x21F0AAAD
SECOND_MIXER = 0x735A2D97


def _mixed(first_key: np.ndarray, second_key: np.ndarray, counter: np.ndarray) -> np.ndarray:
    """Returns a 32-bit hash of the counter under two keys."""
    bits = first_key + counter * np.uint32(GOLDEN)
    bits = (bits ^ (bits >> 16)) * np.uint32(FIRST_MIXER) + second_key
    return (bits ^ (bits >> 15)) * np.uint32(SECOND_MIXER)


def dropout_factors(seed: np.ndarray, nodes: int, units: int, dropout: float) -> np.ndarray:
    """Returns what each of the `(nodes, units)` hidden values is multiplied by. The seed is two int32."""
    first, second = seed.astype(np.int32).view(np.uint32)[:, None, None]
    numbers = np.arange(nodes, dtype=np.uint32)[:, None]
    node_keys = _mixed(first, second, numbers), _mixed(second, first, numbers)
    bits = _mixed(*node_keys, np.arange(units, dtype=np.uint32))
    is_kept = bits >= dropout * 2**32
    return is_kept / (1 - dropout) if dropout < 1 else np.zeros(bits.shape)
