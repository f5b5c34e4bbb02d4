// Stands in for the package's hopper.cuh. Copies and products are done at once, where the hardware takes its time.
#pragma once
#include "runtime/cuda/common.cuh"
#define HAS_TENSOR_MAPS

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
template <int COUNT>
void give_registers() {}
template <int COUNT>
void take_registers() {}
inline float selected(int condition, float chosen, float otherwise) { return condition ? chosen : otherwise; }

inline void begin_products(float*) {}
template <int PENDING>
void end_products(float*) {
  __syncwarp();
}
inline void wait_for_products(float*) { __syncwarp(); }
template <class T, int SIZE>
void warpgroup_product(float (&sums)[SIZE], const T* a, const T* b) {
  shim::warpgroup_product(sums, SIZE, a, b, sizeof(T), same_type<T, bfloat16>);
}
