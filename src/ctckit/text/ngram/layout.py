"""What the readers of models and the kernels that search them both know."""

from ctckit.runtime.arrays import record

NO_PROBABILITY = -100.0  # log10, of <unk> in a model that lacks it, as in KenLM

# One order of a KenLM binary. `start` and the last three are offsets into the file. `size` is a record's, in bytes, or
# in bits for a trie's n-grams. Only a trie has the fields that count bits.
LEVEL = record(
    longs="start count size word_bits probability_bits backoff_bits pointer_bits high_count "
    "highs probability_centres backoff_centres"
)
