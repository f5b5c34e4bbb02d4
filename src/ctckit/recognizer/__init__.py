"""A text-line recogniser built from the operations: data, features, model, training and storage."""

from ctckit.recognizer.recognizer import Recognizer

__all__ = ["Recognizer"]
