"""What ctckit knows of transformers: loading its models, reading their parts, and taking over their methods."""

from ctckit.nn.hugging_face.models import decoder_arguments, frame_counts, is_transducer, vocabulary_of
from ctckit.nn.hugging_face.swap import give_back, take_over

__all__ = ["decoder_arguments", "frame_counts", "give_back", "is_transducer", "take_over", "vocabulary_of"]
