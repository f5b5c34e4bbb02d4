"""What every operation stands on: arrays, argument checks, SIMD, threads, compilation and launching."""
