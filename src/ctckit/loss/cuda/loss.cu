// The CTC loss's kernels, in the order in which they run.
// Constants: DTYPE, MERGE_REPEATED, DELAYED, GROUP and UNROLL (how a row is read), SWEEP_SHARED_BYTES.
#include "loss/cuda/rows.cuh"
#include "loss/cuda/sweep.cuh"
#include "loss/cuda/gradient.cuh"
