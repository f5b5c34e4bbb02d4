// One product of a stage of pipeline.cu, with its operand and its sums in shared memory. division.py mirrors the sizes.
#pragma once
#include "transducer_search/cuda/messages.cuh"

// A block's shared memory and its part of the streamed weights, handed out in turn.
struct Room {
  uint4 *shared, *stream;

  DEVICE Room(const Job& job)
      : shared((uint4*)shared_memory()), stream(job.streams + (i64)blockIdx.x * BLOCK_STREAM_BYTES / 16) {}

  template <class T>
  DEVICE T* take(int count) {
    T* start = (T*)shared;
    shared += ceil_div(count * sizeof(T), 16);
    return start;
  }

  DEVICE uint4* take_stream(int vectors) { return (stream += vectors) - vectors; }
};

template <int DEPTH, int COLUMNS, int TILES, int ROW_WARPS, int IN_REGISTERS, int STREAMED, int PASSES>
struct StageProduct {
  using Core = Product<TILES, ceil_div(DEPTH, 16 * PER_WORD), COLUMNS, ROW_WARPS, IN_REGISTERS, STREAMED, PASSES>;
  static constexpr int ROWS = 16 * TILES;       // of a pass
  static constexpr int SUMS_STRIDE = ROWS + 4;  // so that a warp's results fall into different banks
  static constexpr int SUMS = Core::DEPTH_WARPS * COLUMNS * SUMS_STRIDE;
  static constexpr int SHARED_BYTES_USED = 16 * COLUMNS * Core::STRIDE + 4 * SUMS + 16 * Core::SHARED_VECTORS;

  uint4* operand;
  float* sums;
  Core core;

  // The operand's padding stays 0 for good.
  template <class Places>
  DEVICE StageProduct(Room& room, const Score* weights, Places place_of)
      : operand(room.take<uint4>(COLUMNS * Core::STRIDE)),
        sums(room.take<float>(SUMS)),
        core(room.take<uint4>(Core::SHARED_VECTORS), room.take_stream(PASSES * STREAMED * THREADS), {weights},
             place_of) {
    for (int i = threadIdx.x; i < COLUMNS * Core::STRIDE; i += THREADS) operand[i] = {};
    __syncthreads();
  }

  template <class Sent>
  DEVICE void receive(const uint4* mailbox, int round) {
    Sent::receive(mailbox, round, operand, Core::STRIDE);
  }

  // Sets the first LENGTH values of each column. `read(column, first, bits)` gives PER_MESSAGE of them.
  template <int LENGTH, class Read>
  DEVICE void fill(Read read) {
    constexpr int PER_COLUMN = ceil_div(LENGTH, PER_MESSAGE), COUNT = ceil_div(COLUMNS * PER_COLUMN, THREADS);
    constexpr int BATCH = ceil_div(COUNT, ceil_div(COUNT, 5));  // read before any is stored, so that the loads overlap
#pragma unroll 1
    for (unsigned first = threadIdx.x; first < COLUMNS * PER_COLUMN; first += BATCH * THREADS) {
      uint4 messages[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        unsigned index = min(first + i * THREADS, COLUMNS * PER_COLUMN - 1u), bits[PER_MESSAGE];
        read(index / PER_COLUMN, index % PER_COLUMN * PER_MESSAGE, bits);
        messages[i] = packed(bits);
      }
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        unsigned index = first + i * THREADS;
        if (index < COLUMNS * PER_COLUMN) operand[index / PER_COLUMN * Core::STRIDE + index % PER_COLUMN] = messages[i];
      }
    }
  }

  DEVICE void multiply(int pass) {
    int lane = threadIdx.x % 32, first_column = lane % 4 * 2;
    float* own = sums + (Core::depth_warp() * COLUMNS + first_column) * SUMS_STRIDE + 16 * Core::first_tile() + lane / 4;
    auto keep = [&](int tile, int octet, const float* results) {
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (COLUMNS >= 8 || first_column + i % 2 < COLUMNS)
          own[(8 * octet + i % 2) * SUMS_STRIDE + 16 * tile + i / 2 * 8] = results[i];
    };
    core.multiply(operand, keep, pass);
  }

  // After a barrier.
  DEVICE float result(int column, int row) const {
    float sum = sums[column * SUMS_STRIDE + row];
#pragma unroll
    for (int part = 1; part < Core::DEPTH_WARPS; part++) sum += sums[(part * COLUMNS + column) * SUMS_STRIDE + row];
    return sum;
  }
};

// The last five arguments of a StageProduct, from the constants that begin with its name.
#define SHAPE_OF(name) name##_TILES, name##_ROW_WARPS, name##_IN_REGISTERS, name##_STREAMED, name##_PASSES
