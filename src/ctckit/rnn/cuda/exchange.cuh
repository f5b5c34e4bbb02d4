// How the BLOCKS blocks of a group pass 16-byte messages to one another, once a step. EXCHANGE picks the way:
//
//   WITHIN_BLOCK     one block: shared memory and a barrier.
//   WITHIN_CLUSTER   stores into the receiver's shared memory, counted on its transaction barrier.
//   THROUGH_L2       a mailbox in global memory, which receivers poll. A message's lowest bit says which round it
//                    is of, so no fence or flag is needed. The launch is cooperative: every block is resident.
//
// Rounds alternate between two buffers. That suffices because a block sends round r + 2 only after it has
// received round r + 1 from every block, and each of them sent that after a block barrier that followed its last
// read of round r.
#pragma once
#include "rnn/cuda/product.cuh"

enum { WITHIN_BLOCK, WITHIN_CLUSTER, THROUGH_L2 };
constexpr int POLLED_AT_ONCE = 8;
constexpr int INBOX_COPIES = EXCHANGE == THROUGH_L2 ? 1 : 2;  // the mailbox is then what alternates

// Mailboxes start as zeros, so the first two rounds are marked 1.
DEVICE unsigned mark_of(int round) { return ~round >> 1 & 1; }

// Calls `take(i, message)` in order for each mailbox[first + i * STRIDE] before END; `first` is below STRIDE.
// With two MARKS, the halves of a message were written separately.
template <int END, int STRIDE, int MARKS, class Take>
DEVICE void poll(const uint4* mailbox, int first, int round, Take take) {
  constexpr int COUNT = ceil_div(END, STRIDE), BATCH = ceil_div(COUNT, ceil_div(COUNT, POLLED_AT_ONCE));
  auto exists = [&](int i) { return (i + 1) * STRIDE <= END || (i < COUNT && first + i * STRIDE < END); };
#pragma unroll
  for (int start = 0; start < COUNT; start += BATCH) {
    uint4 messages[BATCH] = {};
    while (true) {
      unsigned late = 0;
#pragma unroll
      for (int i = 0; i < BATCH; i++)
        if (exists(start + i)) messages[i] = load_relaxed(mailbox + first + (start + i) * STRIDE);
#pragma unroll
      for (int i = 0; i < BATCH; i++)
        if (exists(start + i))
          late |= (messages[i].x ^ mark_of(round)) | (MARKS == 2 ? messages[i].z ^ mark_of(round) : 0);
      if (!(late & 1)) break;
      still_waiting();
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      if (exists(start + i)) take(start + i, messages[i]);
  }
}

// An inbox of VECTORS vectors in shared memory, of which MESSAGES are written each round.
template <int VECTORS, int MESSAGES>
struct Inbox {
  static constexpr int SHARED_VECTORS = 1 + INBOX_COPIES * VECTORS;
  u64* barriers;
  uint4* vectors;

  DEVICE Inbox(uint4* shared) : barriers((u64*)shared), vectors(shared + 1) {
    for (int i = threadIdx.x; i < INBOX_COPIES * VECTORS; i += THREADS) vectors[i] = {};
    if constexpr (EXCHANGE == WITHIN_CLUSTER) {
      if (threadIdx.x < 2) barrier_init(barriers + threadIdx.x);
      sync_cluster();
    } else {
      __syncthreads();
    }
  }

  DEVICE uint4* of(int round) const { return vectors + (round & (INBOX_COPIES - 1)) * VECTORS; }

  DEVICE void deliver(int round, int rank, int index, uint4 message) const {
    if constexpr (EXCHANGE == WITHIN_CLUSTER) store_to_block(rank, of(round) + index, barriers + (round & 1), message);
    else of(round)[index] = message;
  }

  DEVICE void wait(int round) const {
    if constexpr (EXCHANGE == WITHIN_CLUSTER) {
      if (threadIdx.x == 0) barrier_expect(barriers + (round & 1), 16 * MESSAGES);
      barrier_wait(barriers + (round & 1), round >> 1 & 1);
    } else {
      __syncthreads();
    }
  }

  // No block may leave while its stores to another's shared memory are on their way.
  DEVICE void close() const {
    if constexpr (EXCHANGE == WITHIN_CLUSTER) sync_cluster();
  }
};
