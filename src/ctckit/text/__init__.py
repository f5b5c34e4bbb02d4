"""Text: vocabularies, decoded results and error rates."""
