// What fibers.cpp gives the kernels.
#pragma once

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

namespace shim {

struct Index {
  unsigned x;
};
struct alignas(8) Slot {
  unsigned words[8];
};
extern Index threadIdx, blockIdx, blockDim, gridDim;
extern char* shared;     // the running block's
extern bool progressed;  // since the scheduler last looked
extern void (*entry)();  // what each thread runs

void yield();
// Every lane of a warp offers a value, and gets all 32.
const Slot* exchange(Slot own);
// At most `resident` blocks run at a time. Returns 1 if they deadlock.
int launch(unsigned blocks, unsigned threads, unsigned bytes, unsigned cluster, unsigned resident, bool reversed);

// What the driver here writes in place of a tensor map.
struct Matrix {
  const char* start;
  long long rows, columns, stride, box_rows;
};
int own_rank();
unsigned long swizzled(unsigned long address);
void copy_box(int rank, void* to, const Matrix& matrix, int column, int row, unsigned long long* barrier);
void warpgroup_product(float* sums, int count, const void* a, const void* b, int value_bytes, bool is_bfloat16);

template <class To, class From>
To cast(From from) {
  return __builtin_bit_cast(To, from);
}

}  // namespace shim

inline float float16_to_float(unsigned short bits) { return shim::cast<_Float16>(bits); }

void __syncthreads();
void mma_float16(float (&sums)[4], uint4 a, unsigned b0, unsigned b1);
void mma_bfloat16(float (&sums)[4], uint4 a, unsigned b0, unsigned b1);
void mma_tf32(float (&sums)[4], uint4 a, unsigned b0, unsigned b1);
void sync_cluster();
void barrier_init(unsigned long long* barrier, int threads = 1);
void barrier_arrive_at(int rank, unsigned long long* barrier);
void barrier_expect(unsigned long long* barrier, int bytes);
void barrier_wait(unsigned long long* barrier, int parity);
void store_to_block(int rank, uint4* to, unsigned long long* barrier, uint4 value);
