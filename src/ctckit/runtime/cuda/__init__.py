"""Compiles CUDA kernels, and turns launches and matrix products into steps of a plan."""
