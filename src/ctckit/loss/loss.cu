// The CTC loss's kernels, in the order in which they run.
// Constants: DTYPE, MERGE_REPEATED, GROUP and UNROLL (how a row is read), SWEEP_SHARED_BYTES.
#include "rows.cuh"
#include "sweep.cuh"
#include "gradient.cuh"
