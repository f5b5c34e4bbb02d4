// The transducer loss's kernels, in the order in which they run.
// Constants: DTYPE, GROUP and UNROLL (how a row is read), and those of `constants` in __init__.py.
#include "transducer/cuda/rows.cuh"
#include "transducer/cuda/sweep.cuh"
#include "transducer/cuda/gradient.cuh"
