// What a block of large.cu has: its shared memory, its threads' places in the layer, and its one or two products.
//
//   whole product   the block's own rows of a matrix, times all of h or dh, which it gathers from the others.
//   split product   the block's own columns of a matrix, times its own m or dz. The blocks sum their results.
#pragma once
#include "rnn/cuda/large_exchange.cuh"

constexpr bool HAS_WHOLE = PROJECTION || !BACKWARD, HAS_SPLIT = PROJECTION || BACKWARD;
constexpr int WHOLE_ROWS = (BACKWARD ? 1 : GATES) * BLOCK_UNITS, SPLIT_DEPTH = (BACKWARD ? GATES : 1) * BLOCK_UNITS;
static_assert(SEQUENCES * larger(BLOCK_UNITS, BLOCK_COLUMNS) / 4 <= THREADS && SEQUENCES <= 32);

using Whole = GroupProduct<WHOLE_ROWS, PADDED_HIDDEN, WHOLE_ROW_GROUPS, WHOLE_IN_REGISTERS>;
using Split = GroupProduct<PADDED_HIDDEN, SPLIT_DEPTH, WARPGROUPS, SPLIT_IN_REGISTERS>;
using WholeSums = PartialSums<Whole::DEPTH_GROUPS, WHOLE_ROWS>;

// Shared memory, in vectors. What the tensor cores read comes first, as it must be aligned.
constexpr int CHUNK_ALIGNMENT = 1024;
constexpr int WHOLE_OPERAND = 0, SPLIT_OPERAND = WHOLE_OPERAND + HAS_WHOLE * Whole::OPERAND_VECTORS;
constexpr int WHOLE_WEIGHTS = SPLIT_OPERAND + HAS_SPLIT * Split::OPERAND_VECTORS;
constexpr int SPLIT_WEIGHTS = WHOLE_WEIGHTS + HAS_WHOLE * Whole::SHARED_VECTORS;
constexpr int SUMS = SPLIT_WEIGHTS + HAS_SPLIT * Split::SHARED_VECTORS;
constexpr int UNIT_TABLE = SUMS + larger(HAS_WHOLE * WholeSums::VECTORS, HAS_SPLIT* Summing::Sums::VECTORS);
constexpr int UNIT_BYTES = 32;
static_assert(sizeof(FourUnits) <= 4 * UNIT_BYTES);
static_assert(CHUNK_ALIGNMENT + 16 * UNIT_TABLE + BLOCK_UNITS * UNIT_BYTES == SHARED_BYTES);

// A group's mailboxes, in vectors.
constexpr int GATHERED_VECTORS = HAS_WHOLE * 2 * Gathering::MESSAGES;
constexpr int MAILBOX_VECTORS = GATHERED_VECTORS + HAS_SPLIT * 2 * Summing::MESSAGES;

DEVICE uint4* shared_vectors(int first) {
  char* start = shared_memory();
  return (uint4*)(start + -shared_address(start) % CHUNK_ALIGNMENT) + first;
}

// Which quad is a thread's, if the block has WIDTH columns.
template <int WIDTH>
struct Seat {
  static constexpr int QUADS = SEQUENCES * WIDTH / 4;
  bool is_taken = QUADS == THREADS || uniform(threadIdx.x < QUADS);
  int sequence = threadIdx.x / (WIDTH / 4), column = threadIdx.x % (WIDTH / 4) * 4;
};

// A thread's place in the layer.
struct Member {
  int rank, direction, first_sequence, steps;
  Seat<BLOCK_UNITS> cell_seat;
  Seat<BLOCK_COLUMNS> hidden_seat;

  DEVICE Member(const Job& job) {
    int group = job.first_group + blockIdx.x / BLOCKS;
    rank = blockIdx.x % BLOCKS;
    direction = group % DIRECTIONS;
    first_sequence = group / DIRECTIONS * SEQUENCES;
    int length = length_of(job, first_sequence + threadIdx.x % 32 % SEQUENCES);
    steps = uniform((int)max_over_lanes<32>(max(length, 0)));
    // The operands' padding stays 0 for good.
    for (int i = threadIdx.x; i < WHOLE_WEIGHTS; i += THREADS) *shared_vectors(i) = {};
    if (threadIdx.x < BLOCK_UNITS / 4) own_units() = FourUnits(job, direction, rank * BLOCK_UNITS + cell_seat.column);
    __syncthreads();
  }

  // The biases and peepholes are in shared memory, to leave more registers for the weights.
  DEVICE FourUnits& own_units() const { return ((FourUnits*)shared_vectors(UNIT_TABLE))[cell_seat.column / 4]; }
  DEVICE bool has_cells() const { return cell_seat.is_taken; }
  DEVICE bool has_hidden() const { return hidden_seat.is_taken && (!PROJECTION || rank < OWNERS); }
  DEVICE uint4* mailboxes(const Job& job) const { return job.mailboxes + (i64)(blockIdx.x / BLOCKS) * MAILBOX_VECTORS; }

  DEVICE void locate(Quad<UNITS>& cells, Quad<HIDDEN>& hidden, const Job& job) const {
    locate_at(cells, job, cell_seat);
    if (PROJECTION) locate_at(hidden, job, hidden_seat);
    else (Place&)hidden = cells;
  }

  template <class Located, int WIDTH>
  DEVICE void locate_at(Located& quad, const Job& job, const Seat<WIDTH>& seat) const {
    quad.locate(job, first_sequence + seat.sequence, direction, rank * WIDTH + seat.column, seat.is_taken);
    quad.length = pinned(quad.length), quad.first_row = pinned(quad.first_row);
    quad.row_stride = uniform(quad.row_stride);
  }

  // In W_hh and in W_hr, or -1 for padding. The block's own rows of W_hh are its units of one gate after another.
  DEVICE int hidden_index(unsigned own_row, int column) const {
    int gate = own_row / BLOCK_UNITS, unit = rank * BLOCK_UNITS + own_row % BLOCK_UNITS;
    return gate < GATES && unit < UNITS && column < HIDDEN ? (gate * UNITS + unit) * HIDDEN + column : -1;
  }
  DEVICE int projection_index(int row, int own_unit) const {
    int unit = rank * BLOCK_UNITS + own_unit;
    return own_unit < BLOCK_UNITS && unit < UNITS && row < HIDDEN ? row * UNITS + unit : -1;
  }
  DEVICE const Score* weights(const Job& job, bool of_projection) const {
    if (of_projection) return direction ? job.second_projection_weights : job.projection_weights;
    return direction ? job.second_hidden_weights : job.hidden_weights;
  }
};

// Makes what the block has written to shared memory an operand.
DEVICE void meet_before_product() {
  show_to_products();
  __syncthreads();
}

struct WholeProduct {
  Whole product;
  Gathering gathering;
  WholeSums sums = {(float*)shared_vectors(SUMS)};
  int results_at, own_sums_at;

  DEVICE WholeProduct(const Job& job, const Member& self)
      : product(shared_vectors(WHOLE_WEIGHTS), shared_vectors(WHOLE_OPERAND), self.weights(job, BACKWARD),
                [&](int row, int k) { return BACKWARD ? self.projection_index(k, row) : self.hidden_index(row, k); }),
        gathering(self.mailboxes(job), self.rank) {
    int lane = threadIdx.x % 32;
    results_at = pinned(WholeSums::index(product.depth_group, lane % 4 * 2, product.first_row + lane / 4));
    own_sums_at = pinned(WholeSums::index(0, self.cell_seat.sequence, self.cell_seat.column));
  }

  // A block barrier must come between this and `result`.
  template <class Meanwhile>
  DEVICE void gather_and_multiply(int round, Meanwhile meanwhile) {
    gathering.collect(round, shared_vectors(WHOLE_OPERAND));
    meet_before_product();
    product.multiply(meanwhile, [&](int row, int octet, const float* results) {
      sums.put(results_at + WholeSums::index(0, 8 * octet, row), results);
    });
  }

  DEVICE void result(int gate, Real (&totals)[4]) const { sums.total(own_sums_at + gate * BLOCK_UNITS, totals); }
};

struct SplitProduct {
  Split product;
  Summing summing;
  Summing::Sums sums = {(float*)shared_vectors(SUMS)};
  Seat<BLOCK_UNITS> seat;
  int own_sums_at;

  DEVICE SplitProduct(const Job& job, const Member& self)
      : product(shared_vectors(SPLIT_WEIGHTS), shared_vectors(SPLIT_OPERAND), self.weights(job, !BACKWARD),
                [&](int row, int k) { return BACKWARD ? self.hidden_index(k, row) : self.projection_index(row, k); }),
        summing(self.mailboxes(job) + GATHERED_VECTORS, self.rank, product.first_row) {
    own_sums_at = pinned(Summing::Sums::index(0, self.hidden_seat.sequence, self.hidden_seat.column));
  }

  DEVICE void put_operand(int gate, Four<Score> values) const {
    // Whole chunks are added apart, so that few addresses need a register.
    uint4* chunk = shared_vectors(SPLIT_OPERAND) + gate * BLOCK_UNITS / CHUNK_DEPTH * SEQUENCES * 8;
    put_four(swizzled_values<SEQUENCES>(chunk, seat.sequence, gate * BLOCK_UNITS % CHUNK_DEPTH + seat.column), values);
  }

  template <class Meanwhile>
  DEVICE void multiply_and_send(int round, Meanwhile meanwhile) {
    meet_before_product();
    product.multiply(meanwhile,
                     [&](int row, int octet, const float* results) { summing.send(round, row, octet, results); });
  }

  DEVICE void collect(int round) {
    summing.collect(round, sums);
    __syncthreads();
  }

  DEVICE void result(Real (&totals)[4]) const { sums.total(own_sums_at, totals); }
};
