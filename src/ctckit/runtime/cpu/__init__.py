"""What CPU kernels are written with: SIMD vectors, typed pointers and records, and the `Kernel` decorator."""
