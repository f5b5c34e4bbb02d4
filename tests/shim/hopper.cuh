// Stands in for the package's hopper.cuh. Copies and products are done at once, where the hardware takes its time.
#pragma once
#include "runtime/cuda/common.cuh"

struct alignas(64) TensorMap {
  shim::Matrix matrix;
  char unused[128 - sizeof matrix];
};

template <int RECEIVERS>
void copy_box(void* to, const TensorMap* map, int column, int row, unsigned long long* barrier) {
  for (int rank = 0; rank < RECEIVERS; rank++)
    shim::copy_box(RECEIVERS == 1 ? shim::own_rank() : rank, to, map->matrix, column, row, barrier);
}
inline void barrier_arrive(unsigned long long* barrier) { barrier_arrive_at(shim::own_rank(), barrier); }
inline void count_with_release(unsigned* counter) { store_relaxed(counter, *counter + 1); }
inline unsigned load_with_acquire(const unsigned* counter) { return load_relaxed(counter); }
inline void show_to_copy_engine() {}
inline void show_to_products() {}
template <int COUNT>
void give_registers() {}
template <int COUNT>
void take_registers() {}
inline float selected(int condition, float chosen, float otherwise) { return condition ? chosen : otherwise; }

template <class T>
struct Operand {
  const T* start;

  static Operand at(const T* start) { return {start}; }
  Operand renewed() const { return *this; }
  Operand advanced(int vectors) const { return {(const T*)((const uint4*)start + vectors)}; }
};

inline void hold(float*) {}
inline void begin_products(float*) {}
template <int PENDING>
void end_products(float* = nullptr) {
  __syncwarp();
}
inline void wait_for_products(float*) { __syncwarp(); }
template <class T, int SIZE>
void warpgroup_product(float (&sums)[SIZE], Operand<T> a, Operand<T> b) {
  shim::warpgroup_product(sums, SIZE, a.start, b.start, sizeof(T), same_type<T, bfloat16>);
}
template <class T, int SIZE>
void warpgroup_product(float (&sums)[SIZE], const uint4& a, Operand<T> b) {
  for (int octet = 0; octet < SIZE / 4; octet++) {
    u64 address = (u64)b.start + 128 * (8 * octet + threadIdx.x % 32 / 4) + 4 * (threadIdx.x % 4);
    auto word = [&](int offset) { return *(const unsigned*)shim::swizzled(address + offset); };
    (same_type<T, bfloat16> ? mma_bfloat16 : mma_float16)((float (&)[4])sums[4 * octet], a, word(0), word(16));
  }
}
