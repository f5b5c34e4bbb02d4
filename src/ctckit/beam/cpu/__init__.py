"""Beam search's kernels."""
