// What only sm_90a can do: the bulk copy engine's boxes, and a warpgroup's products. The host shim replaces this file.
#pragma once
#include "runtime/cuda/common.cuh"

// A matrix of 16-bit words and the size of its boxes, as `Gpu.tensor_maps` describes them. A box's rows are 128 bytes.
struct alignas(64) TensorMap {
  char opaque[128];
};

// Starts to copy a box to the same place in RECEIVERS blocks of the cluster, and counts its bytes on their barriers.
// What lies outside the matrix is 0. The vectors of each row are swizzled, as warpgroup_product reads them.
template <int RECEIVERS>
DEVICE void copy_box(void* to, const TensorMap* map, int column, int row, unsigned long long* barrier) {
#define COPY_BOX "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
  if constexpr (RECEIVERS == 1)
    asm volatile(COPY_BOX " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)), "l"(map), "r"(column), "r"(row),
                 "r"(shared_address(barrier))
                 : "memory");
  else
    asm volatile(COPY_BOX ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)), "l"(map),
                 "r"(column), "r"(row), "r"(shared_address(barrier)), "h"((unsigned short)((1 << RECEIVERS) - 1))
                 : "memory");
}

DEVICE void barrier_arrive(unsigned long long* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// At the barrier in the same place of block `rank` of the cluster.
DEVICE void barrier_arrive_at(int rank, unsigned long long* barrier) {
  asm volatile("{ .reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a]; }" ::"r"(
                   shared_address(barrier)),
               "r"(rank)
               : "memory");
}

// A counter in global memory. Whoever sees a count also sees what its thread had written, or knew to be written.
DEVICE void count_with_release(unsigned* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}
DEVICE unsigned load_with_acquire(const unsigned* counter) {
  unsigned count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

// Later copies from global memory, or products of shared memory, see what this thread has written or knows to be
// written by ordinary stores. A fence that names no kind of memory also waits for all stores under way.
DEVICE void show_to_copy_engine() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
DEVICE void show_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A whole warpgroup, which is four warps, sets how many registers each of its threads has.
template <int COUNT>
DEVICE void give_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// A choice that the compiler cannot turn into a branch or an index.
DEVICE float selected(int condition, float chosen, float otherwise) {
  float value;
  asm("{ .reg .pred p; setp.ne.b32 p, %1, 0; selp.f32 %0, %2, %3, p; }"
      : "=f"(value)
      : "r"(condition), "f"(chosen), "f"(otherwise));
  return value;
}

// Keeps the compiler from moving any use of the sums across this point.
template <int SIZE>
DEVICE void hold(float (&sums)[SIZE]) {
#pragma unroll
  for (int i = 0; i < SIZE; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

// Products run in the background, in groups. Their sums may be read only after `wait_for_products`.
template <int SIZE>
DEVICE void begin_products(float (&sums)[SIZE]) {
  hold(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Ends a group, and waits until only the last PENDING are still running.
template <int PENDING>
DEVICE void end_products() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
template <int PENDING, int SIZE>
DEVICE void end_products(float (&sums)[SIZE]) {
  end_products<PENDING>();
  hold(sums);
}

template <int SIZE>
DEVICE void wait_for_products(float (&sums)[SIZE]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  hold(sums);
}

// Where a product finds rows of 128 swizzled bytes in shared memory, of which each eight take 1,024.
template <class T>
struct Operand {
  unsigned place;

  DEVICE static Operand at(const T* start) { return {(shared_address(start) & 0x3FFFF) >> 4 | 1 << 16}; }
  // By a whole warp. The compiler then cannot work out each instruction's operand before a loop, and keep them all.
  DEVICE Operand renewed() const { return {uniform(place)}; }
  DEVICE Operand advanced(int vectors) const { return {place + vectors}; }
  DEVICE unsigned long long descriptor() const { return place | (1024ULL >> 4) << 32 | 1ULL << 62; }
};

#define FOUR_SUMS(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
#define EIGHT_SUMS(at) FOUR_SUMS(at), FOUR_SUMS(at + 4)
#define TWELVE_SUMS(at) EIGHT_SUMS(at), FOUR_SUMS(at + 8)
#define SIXTEEN_SUMS(at) TWELVE_SUMS(at), FOUR_SUMS(at + 12)
#define SIXTY_FOUR_SUMS(at) SIXTEEN_SUMS(at), SIXTEEN_SUMS(at + 16), SIXTEEN_SUMS(at + 32), SIXTEEN_SUMS(at + 48)
#define EIGHT_NAMES "%0, %1, %2, %3, %4, %5, %6, %7"
#define TWELVE_NAMES EIGHT_NAMES ", %8, %9, %10, %11"
#define SIXTEEN_NAMES TWELVE_NAMES ", %12, %13, %14, %15"
#define FEW_NAMES SIXTEEN_NAMES ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FIRST_NAMES \
  FEW_NAMES ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define LATER_NAMES \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// `names` are those of the sums and the two operands. The options are scales, and for halves transpositions.
#define PRODUCT(columns, types, names, options, sums, ...) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns types " " names ", " options ";" : sums : __VA_ARGS__)
#define BOTH_SHARED "l"(a.descriptor()), "l"(b.descriptor())
#define LEFT_HELD "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b.descriptor())
#define LIST(...) __VA_ARGS__
#define SHARED_PRODUCT(columns, names, ...)                                                        \
  if constexpr (same_type<T, float16>)                                                             \
    PRODUCT(columns, "k16.f32.f16.f16", names, "1, 1, 1, 0, 0", LIST(__VA_ARGS__), BOTH_SHARED);   \
  else if constexpr (same_type<T, bfloat16>)                                                       \
    PRODUCT(columns, "k16.f32.bf16.bf16", names, "1, 1, 1, 0, 0", LIST(__VA_ARGS__), BOTH_SHARED); \
  else PRODUCT(columns, "k8.f32.tf32.tf32", names, "1, 1, 1", LIST(__VA_ARGS__), BOTH_SHARED)
#define HELD_PRODUCT(columns, names, ...)                                                   \
  if constexpr (same_type<T, float16>)                                                      \
    PRODUCT(columns, "k16.f32.f16.f16", names, "1, 1, 1, 0", LIST(__VA_ARGS__), LEFT_HELD); \
  else PRODUCT(columns, "k16.f32.bf16.bf16", names, "1, 1, 1, 0", LIST(__VA_ARGS__), LEFT_HELD)

// By a warpgroup: sums[64 x 2 SIZE] += a[64 x K] * b[2 SIZE x K], with both operands' rows in shared memory.
// K values are 32 bytes: 16 halves, or 8 floats that are read as TF32.
// Lane 4g + q of warp w holds, as sum i, row 16w + g + 8 (i / 2 % 2) at column 8 (i / 4) + 2q + i % 2.
template <class T, int SIZE>
DEVICE void warpgroup_product(float (&sums)[SIZE], Operand<T> a, Operand<T> b) {
  if constexpr (SIZE == 8) {
    SHARED_PRODUCT(16, "{" EIGHT_NAMES "}, %8, %9", EIGHT_SUMS(0));
  } else if constexpr (SIZE == 12) {
    SHARED_PRODUCT(24, "{" TWELVE_NAMES "}, %12, %13", TWELVE_SUMS(0));
  } else if constexpr (SIZE == 16) {
    SHARED_PRODUCT(32, "{" SIXTEEN_NAMES "}, %16, %17", SIXTEEN_SUMS(0));
  } else if constexpr (SIZE == 32) {
    SHARED_PRODUCT(64, "{" FEW_NAMES "}, %32, %33", SIXTEEN_SUMS(0), SIXTEEN_SUMS(16));
  } else if constexpr (SIZE == 64) {
    SHARED_PRODUCT(128, "{" FIRST_NAMES "}, %64, %65", SIXTY_FOUR_SUMS(0));
  } else {
    SHARED_PRODUCT(256, "{" FIRST_NAMES ", " LATER_NAMES "}, %128, %129", SIXTY_FOUR_SUMS(0), SIXTY_FOUR_SUMS(64));
  }
}

// The same for halves, with `a` in registers. Each warp holds its 16 rows as ptx.cuh's `mma_float16` takes them.
template <class T, int SIZE>
DEVICE void warpgroup_product(float (&sums)[SIZE], const uint4& a, Operand<T> b) {
  static_assert(sizeof(T) == 2 && SIZE <= 16);
  if constexpr (SIZE == 8) {
    HELD_PRODUCT(16, "{" EIGHT_NAMES "}, {%8, %9, %10, %11}, %12", EIGHT_SUMS(0));
  } else if constexpr (SIZE == 12) {
    HELD_PRODUCT(24, "{" TWELVE_NAMES "}, {%12, %13, %14, %15}, %16", TWELVE_SUMS(0));
  } else {
    HELD_PRODUCT(32, "{" SIXTEEN_NAMES "}, {%16, %17, %18, %19}, %20", SIXTEEN_SUMS(0));
  }
}
