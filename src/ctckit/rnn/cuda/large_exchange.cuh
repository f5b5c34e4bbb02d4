// How the blocks of large.cu pass values to one another: through mailboxes that they poll (see polling.cuh).
// The first OWNERS blocks of a group each own BLOCK_COLUMNS columns of h or of its gradient.
//
//   Gathering   each owner sends its columns, and every block takes them all, as the operand of a *whole* product.
//   Summing     each block sends the results of a *split* product, which are its share of every column. Each owner
//               takes the shares of its columns, and adds them up in a fixed order.
//
// A group has two mailboxes of each kind, and rounds alternate between them. That suffices because a block sends
// round r + 2 only after it has received something that every reader sent after its last read of round r.
#pragma once
#include "rnn/cuda/large_product.cuh"
#include "rnn/cuda/operands.cuh"
#include "rnn/cuda/polling.cuh"

constexpr int OWNERS = ceil_div(HIDDEN, BLOCK_COLUMNS), PADDED_HIDDEN = OWNERS * BLOCK_COLUMNS;

// PARTS partial sums in shared memory, for each sequence and each of WIDTH columns.
template <int PARTS, int WIDTH>
struct PartialSums {
  static constexpr int STRIDE = WIDTH + 4;  // so that `put` meets no bank conflict
  static constexpr int VECTORS = PARTS * SEQUENCES * STRIDE / 4;
  float* values;

  DEVICE static constexpr int index(int part, int sequence, int column) {
    return (part * SEQUENCES + sequence) * STRIDE + column;
  }

  // Takes a thread's results of a product: two columns, eight apart, of two neighbouring sequences.
  DEVICE void put(int at, const float* sums) const {
#pragma unroll
    for (int i = 0; i < 4; i++) values[at + index(0, i % 2, i / 2 * 8)] = sums[i];
  }

  DEVICE void total(int at, Real (&totals)[4]) const {
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
      Four<float> sums = *(const Four<float>*)(values + at + index(part, 0, 0));
#pragma unroll
      for (int i = 0; i < 4; i++) totals[i] = part == 0 ? sums.at[i] : totals[i] + sums.at[i];
    }
  }
};

// A message is eight columns of one sequence. An owner's messages lie together, so blocks share no cache lines.
struct Gathering {
  static constexpr int ROW_MESSAGES = BLOCK_COLUMNS / 8, OWN_MESSAGES = SEQUENCES * ROW_MESSAGES;
  static constexpr int MESSAGES = OWNERS * OWN_MESSAGES;
  // Each polling thread takes the same message of every OWNERS_AT_ONCE-th owner.
  static constexpr int OWNERS_AT_ONCE = smaller(THREADS / OWN_MESSAGES, OWNERS),
                       POLLERS = OWNERS_AT_ONCE * OWN_MESSAGES;

  uint4* mailboxes;
  int sent_at;

  DEVICE Gathering(uint4* its_mailboxes, int rank) : mailboxes(its_mailboxes) {
    sent_at = pinned(rank * OWN_MESSAGES + threadIdx.x / 2 % OWN_MESSAGES);
  }

  DEVICE uint4* mailbox(int round) const { return mailboxes + (round & 1) * MESSAGES; }

  // By the whole warps that have quads of h. Each two neighbours make a message.
  DEVICE void send(int round, const Real (&values)[4]) const {
    uint2 own = bit_cast<uint2>(narrowed(values));
    uint2 next = {__shfl_xor_sync(ALL_LANES, own.x, 1), __shfl_xor_sync(ALL_LANES, own.y, 1)};
    own.x = (own.x & 0xFFFF0000) | marked_operand(values[0], mark_of(round));
    if (threadIdx.x % 2 == 0) store_relaxed(mailbox(round) + sent_at, {own.x, own.y, next.x, next.y});
  }

  DEVICE void collect(int round, uint4* operand) {
    if (POLLERS < THREADS && threadIdx.x >= POLLERS) return;
    int sequence = threadIdx.x % OWN_MESSAGES / ROW_MESSAGES;
    int first_vector = threadIdx.x / OWN_MESSAGES * ROW_MESSAGES + threadIdx.x % ROW_MESSAGES;
    auto place = [&](int i, uint4 message) {
      message.x &= ~1u;
      // Whole chunks are added last, so that few addresses need a register.
      int onward = i * OWNERS_AT_ONCE * ROW_MESSAGES;
      operand[swizzled_vector<SEQUENCES>(sequence, first_vector + onward % 8) + onward / 8 * SEQUENCES * 8] = message;
    };
    poll<MESSAGES, POLLERS, 1>(mailbox(round), threadIdx.x, round, place);
  }
};

// A share is one thread's results for two columns of two sequences. A *piece* is one block's shares of 16 columns.
// Shares of a gradient are rounded to halves, as in persistent.cu, and two then fill a message.
struct Summing {
  using Share = Either<BACKWARD, uint2, uint4>::Type;
  static constexpr int PER_MESSAGE = sizeof(uint4) / sizeof(Share);
  static constexpr int PIECE_SHARES = 32 * OCTETS, PIECE_MESSAGES = PIECE_SHARES / PER_MESSAGE;
  static constexpr int OWN_PIECES = BLOCK_COLUMNS / 16, MESSAGES = PADDED_HIDDEN / 16 * BLOCKS * PIECE_MESSAGES;
  // Each polling thread adds up every PARTS-th block's messages, in the order of the blocks.
  static constexpr int PART_THREADS = OWN_PIECES * PIECE_MESSAGES, PARTS = smaller(THREADS / PART_THREADS, BLOCKS);
  using Sums = PartialSums<PARTS, BLOCK_COLUMNS>;

  uint4* mailboxes;
  int sent_at, polled_at, first_message, sums_at;
  bool polls;

  // `first_column` is the first that this thread's warp has results for.
  DEVICE Summing(uint4* its_mailboxes, int rank, int first_column) : mailboxes(its_mailboxes) {
    int lane = threadIdx.x % 32;
    sent_at = pinned((first_column / 16 * BLOCKS + rank) * PIECE_SHARES + lane % 4 * 8 + lane / 4);
    int part = threadIdx.x / PART_THREADS, piece = threadIdx.x % PART_THREADS / PIECE_MESSAGES;
    int message = threadIdx.x % PIECE_MESSAGES, share = message * PER_MESSAGE;
    polls = part < PARTS && (!PROJECTION || rank < OWNERS);
    polled_at = pinned((rank * OWN_PIECES + piece) * BLOCKS * PIECE_MESSAGES);
    first_message = pinned(part * PIECE_MESSAGES + message);
    sums_at = pinned(Sums::index(part, share / 8 * 2, 16 * piece + share % 8));
  }

  DEVICE uint4* mailbox(int round) const { return mailboxes + (round & 1) * MESSAGES; }

  // Takes what a product emits.
  DEVICE void send(int round, int column, int octet, const float* sums) const {
    Share share;
    if constexpr (BACKWARD) share = bit_cast<Share>(narrowed({sums[0], sums[1], sums[2], sums[3]}));
    else share = bit_cast<Share>(Four<float>{sums[0], sums[1], sums[2], sums[3]});
    share.x = (share.x & ~1u) | mark_of(round);
    store_relaxed((Share*)mailbox(round) + sent_at + column / 16 * BLOCKS * PIECE_SHARES + 32 * octet, share);
  }

  DEVICE void collect(int round, const Sums& partial_sums) {
    if (!polls) return;
    float sums[PER_MESSAGE][4] = {};
    auto add = [&](int, uint4 message) {
      message.x &= ~1u;
      if (PER_MESSAGE == 2) message.z &= ~1u;
      struct Addends {
        Four<Either<BACKWARD, Score, float>::Type> shares[PER_MESSAGE];
      } addends = bit_cast<Addends>(message);
#pragma unroll
      for (int i = 0; i < 4 * PER_MESSAGE; i++) sums[i / 4][i % 4] += widen(addends.shares[i / 4].at[i % 4]);
    };
    const uint4* own_piece = mailbox(round) + polled_at;
    poll<BLOCKS * PIECE_MESSAGES, PARTS * PIECE_MESSAGES, PER_MESSAGE>(own_piece, first_message, round, add);
#pragma unroll
    for (int share = 0; share < PER_MESSAGE; share++) partial_sums.put(sums_at + share, sums[share]);
  }
};
