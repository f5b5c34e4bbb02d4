// Writes integers that arrived as the kernel's own arguments. Unlike a copy from host memory, this never waits
// for the stream, and a CUDA graph records the values, not an address that will be gone at replay.
// Constant: CAPACITY. A thread owns a value.
#include "runtime/cuda/common.cuh"

struct Job {
  int* destination;
  i64 count;
};
struct Values {
  int values[CAPACITY];
};

KERNEL(32) upload(const GRID_CONSTANT Job job, const GRID_CONSTANT Values given) {
  int index = blockIdx.x * 32 + threadIdx.x;
  if (index < job.count) job.destination[index] = given.values[index];
}

// Never launched: the driver is asked how many clusters of it would fit.
KERNEL(256) placeholder(const GRID_CONSTANT Job job) {}
