// The whole recurrence in one launch, with the recurrent weights on the chip throughout. lstm.cuh has the equations.
//
// Owners:    a group of BLOCKS blocks takes one direction of SEQUENCES sequences. A block owns BLOCK_UNITS units:
//            their four gates' rows of the weights, and their cells. A warp has 16 units of two sequences at a time.
// Forward:   every block sends its h to all, then z = W[own rows] h.
// Backward:  every block computes W[own rows]^T dz, which is a part of every unit's dh, and sends each block its
//            share to add up. That moves half the bytes, or less, that sending dz to all would.
// Bound by:  the latency of a step's exchange, product and cells. Global loads run a step ahead, from lines that
//            were asked into the L2 some steps earlier.
// Barriers:  the exchange (see exchange.cuh) and one block barrier a step, between product and cells. Forwards,
//            the next product cannot start until every warp has read its sums, as it needs their h. Backwards,
//            dz alternates between two buffers, as a warp may still be multiplying when another has its dh.
// Constants: those of lstm.cuh, BLOCKS, BLOCK_UNITS, SEQUENCES, EXCHANGE, FORWARD_ROW_WARPS, REGISTER_FRAGMENTS,
//            SHORT_MMA, BACKWARD (which kernel), SHARED_BYTES.
#define TENSOR_CORE_GRADE true
#include "rnn/cells/lstm.cuh"
#include "rnn/cuda/exchange.cuh"

constexpr int UNIT_TILES = BLOCK_UNITS / 16, PAIR_WARPS = WARPS / UNIT_TILES;
constexpr int CELLS = ceil_div(SEQUENCES / 2, PAIR_WARPS);  // of a thread, all of one unit
constexpr int TILE_VECTORS = 32 * OCTETS;
constexpr int PREFETCH_STEPS = 4;

struct Member {
  int group, rank, direction, first_sequence, steps;
  int unit_tile, row;  // the thread's unit is 16 * unit_tile + row of the block's

  DEVICE Member(const Job& job) {
    group = job.first_group + blockIdx.x / BLOCKS, rank = blockIdx.x % BLOCKS;
    direction = group % DIRECTIONS, first_sequence = group / DIRECTIONS * SEQUENCES;
    unit_tile = threadIdx.x / 32 % UNIT_TILES, row = threadIdx.x % 16;
    steps = max(length_of(job, first_sequence + threadIdx.x % SEQUENCES), 0);
#pragma unroll
    for (int distance = SEQUENCES / 2; distance > 0; distance /= 2)
      steps = max(steps, __shfl_xor_sync(ALL_LANES, steps, distance));
    steps = uniform(steps);
  }

  DEVICE int unit() const { return rank * BLOCK_UNITS + 16 * unit_tile + row; }
  DEVICE int column(int cell) const {
    return 2 * (threadIdx.x / 32 / UNIT_TILES + cell * PAIR_WARPS) + threadIdx.x / 16 % 2;
  }
  DEVICE bool has_cells() const { return PAIR_WARPS <= SEQUENCES / 2 || uniform(column(0) < SEQUENCES); }
  DEVICE void locate(Place& place, const Job& job, int cell) const {
    place.locate(job, first_sequence + column(cell), direction, unit(), has_cells());
    place.length = pinned(place.length), place.first_row = pinned(place.first_row);
    place.row_stride = uniform(place.row_stride);
  }
  DEVICE Columns columns(const Job& job) const {
    Columns all(job, unit());
    all.saved = pinned(all.saved), all.cells = pinned(all.cells);
    if (BACKWARD) all.dz = pinned(all.dz), all.d_output = pinned(all.d_output);
    else all.gates = pinned(all.gates), all.output = pinned(all.output);
    return all;
  }

  DEVICE const Score* weights(const Job& job) const {
    return direction ? job.second_hidden_weights : job.hidden_weights;
  }
  // Where the row of weights for one of the block's gates starts; -1 for padding.
  DEVICE int weight_row(int gate, int block_unit) const {
    int own_unit = rank * BLOCK_UNITS + block_unit;
    return UNITS % BLOCK_UNITS != 0 && own_unit >= UNITS ? -1 : (gate * UNITS + own_unit) * UNITS;
  }
};

#if !BACKWARD

using Gates = Product<4 * UNIT_TILES, ceil_div(BLOCKS* BLOCK_UNITS, 16 * PER_WORD), FORWARD_ROW_WARPS>;
constexpr int WARP_MESSAGES = 8 / PER_WORD;  // for 16 units of two sequences
constexpr int ROW_MESSAGES = BLOCKS * BLOCK_UNITS / (4 * PER_WORD), MESSAGES = SEQUENCES * ROW_MESSAGES;
using HiddenInbox = Inbox<SEQUENCES * Gates::STRIDE, MESSAGES>;
constexpr int PARTIAL_VECTORS = 4 * UNIT_TILES * TILE_VECTORS, STAGING_VECTORS = WARPS * CELLS * WARP_MESSAGES;
static_assert(16 * (HiddenInbox::SHARED_VECTORS + Gates::DEPTH_WARPS * PARTIAL_VECTORS + STAGING_VECTORS +
                    Gates::SHARED_VECTORS) ==
              SHARED_BYTES);

// h as an operand. A half that begins a polled message is the nearest one whose lowest bit is the round's mark.
DEVICE unsigned marked_operand(Real h, int round) {
  unsigned bits = operand_bits(h);
  if (EXCHANGE != THROUGH_L2 || threadIdx.x % (4 * PER_WORD) != 0 || (bits & 1) == mark_of(round)) return bits;
  if (PER_WORD == 1 || h != h || (bits & 0x7FFF) == 0) return bits ^ 1;
  return fabs(widen(narrow(h))) < fabs(h) ? bits + 1 : bits - 1;
}

RESIDENT_KERNEL(THREADS) recurrence(const GRID_CONSTANT Job job) {
  Member self(job);
  uint4* partials = (uint4*)shared_memory() + HiddenInbox::SHARED_VECTORS;
  uint4* staging = partials + Gates::DEPTH_WARPS * PARTIAL_VECTORS;
  Gates product(
      staging + STAGING_VECTORS, self.weights(job),
      [&](unsigned row) { return self.weight_row(row / 16 % 4, row / 64 * 16 + row % 16); },
      [](int k) { return k < UNITS ? k : -1; });
  HiddenInbox inbox((uint4*)shared_memory());
  uint4* mailbox = job.mailboxes + (i64)self.group * 2 * MESSAGES;
  UnitParameters own(job, self.direction, self.unit());
  Columns columns = self.columns(job);
  ForwardCell cells[CELLS] = {};
  int lane = threadIdx.x % 32, sums_at[CELLS];
#pragma unroll
  for (int i = 0; i < CELLS; i++) {
    self.locate(cells[i], job, i);
    cells[i].h = cells[i].state(job, job.initial_hidden);
    cells[i].c = cells[i].state(job, job.initial_cell);
    cells[i].load(columns, 0);
    sums_at[i] = pinned(16 * self.unit_tile * TILE_VECTORS + result_index(self.row, self.column(i)));
  }
  bool has_cells = self.has_cells(), for_backward = job.cells != nullptr;
  const Score* prefetched = pinned(columns.gates + lane % 4 * UNITS);
  int partials_at =
      pinned(Gates::depth_warp() * PARTIAL_VECTORS + Gates::first_tile() * TILE_VECTORS + Gates::own_slot());

  // A warp's h goes through shared memory to be cut into messages; each lane then sends one of them to some blocks.
  constexpr int DESTINATION_STRIDE = EXCHANGE == THROUGH_L2 ? ROW_MESSAGES : Gates::STRIDE, HALF = WARP_MESSAGES / 2;
  int part = lane % WARP_MESSAGES, first_rank = pinned(lane / WARP_MESSAGES);
  int staged_at = pinned(threadIdx.x / 32 * CELLS * 32 + lane),
      message_at = pinned(threadIdx.x / 32 * CELLS * WARP_MESSAGES + part);
  int destination = pinned((self.column(0) / 2 * 2 + part / HALF) * DESTINATION_STRIDE +
                           (self.rank * UNIT_TILES + self.unit_tile) * HALF + part % HALF);
  auto send_h = [&](int round) {
#pragma unroll
    for (int i = 0; i < CELLS; i++) store_operand(staging, staged_at + 32 * i, marked_operand(cells[i].h, round));
    __syncwarp();
#pragma unroll
    for (int i = 0; i < CELLS; i++) {
      uint4 message = staging[message_at + i * WARP_MESSAGES];
      int index = destination + 2 * i * PAIR_WARPS * DESTINATION_STRIDE;
      if constexpr (EXCHANGE == THROUGH_L2) {
        if (first_rank == 0) store_relaxed(mailbox + ((round & 1) * MESSAGES + index), message);
      } else {
#pragma unroll
        for (int rank = 0; rank < BLOCKS; rank += 32 / WARP_MESSAGES)
          if (rank + 32 / WARP_MESSAGES <= BLOCKS || rank + first_rank < BLOCKS)
            inbox.deliver(round, rank + first_rank, index, message);
      }
    }
  };

  if (has_cells && self.steps > 0) send_h(0);
  for (int step = 0; step < self.steps; step++) {
    if constexpr (EXCHANGE == THROUGH_L2)
      poll<MESSAGES, THREADS, 1>(mailbox + (step & 1) * MESSAGES, threadIdx.x, step, [&](int i, uint4 message) {
        unsigned index = threadIdx.x + i * THREADS;
        inbox.of(step)[index / ROW_MESSAGES * Gates::STRIDE + index % ROW_MESSAGES] = message;
      });
    inbox.wait(step);
    product.multiply(inbox.of(step), [&](int tile, int octet, uint4 sums) {
      partials[partials_at + tile * TILE_VECTORS + 32 * octet] = sums;
    });
    __syncthreads();
    if (!has_cells) continue;
#pragma unroll
    for (int i = 0; i < CELLS; i++) {
      Real recurrent[4];
#pragma unroll
      for (int j = 0; j < 4 * Gates::DEPTH_WARPS; j++) {
        float part = ((const float*)partials)[sums_at[i] + 4 * (j / 4 * PARTIAL_VECTORS + j % 4 * TILE_VECTORS)];
        recurrent[j % 4] = j < 4 ? part : recurrent[j % 4] + part;
      }
      cells[i].advance(step, own, recurrent);
    }
    if (step + 1 < self.steps) send_h(step + 1);
#pragma unroll
    for (int i = 0; i < CELLS; i++) {
      cells[i].load(columns, step + 1);
      cells[i].store(columns, step, for_backward);
      const Score* ahead = in_row<4>(prefetched, cells[i].row(step + PREFETCH_STEPS));
      if (cells[i].active(step + PREFETCH_STEPS)) prefetch_to_l2(ahead);
    }
  }
#pragma unroll
  for (int i = 0; i < CELLS; i++) {
    cells[i].fill_padding(job, columns);
    cells[i].store_state(job);
  }
  inbox.close();
}

#else

using Hidden = Product<BLOCKS * UNIT_TILES, 4 * UNIT_TILES / PER_WORD, WARPS>;
constexpr int SHARE_VECTORS = UNIT_TILES * TILE_VECTORS, MESSAGES = BLOCKS * SHARE_VECTORS;
// Through the L2 the bytes count, so a layer of halves rounds its shares to halves, and two fill a message.
constexpr int PER_MESSAGE = EXCHANGE == THROUGH_L2 ? PER_WORD : 1;
using Share = Either<PER_MESSAGE == 2, uint2, uint4>::Type;
// Polling threads add shares up as they come, and leave fewer parts than there are blocks.
constexpr int SHARE_MESSAGES = SHARE_VECTORS / PER_MESSAGE, POLLERS = smaller(SHARE_MESSAGES, THREADS);
constexpr int PARTS = EXCHANGE == THROUGH_L2 ? THREADS / POLLERS : BLOCKS;
using ShareInbox = Inbox<PARTS * SHARE_VECTORS, MESSAGES>;
constexpr int DZ_VECTORS = SEQUENCES * Hidden::STRIDE;
static_assert(16 * (ShareInbox::SHARED_VECTORS + 2 * DZ_VECTORS + Hidden::SHARED_VECTORS) == SHARED_BYTES);

struct Addends {
  Either<PER_MESSAGE == 2, Score, float>::Type value[4 * PER_MESSAGE];
};

DEVICE Share marked_share(uint4 sums, int round) {
  if constexpr (PER_MESSAGE == 2) {
    auto half = [](unsigned sum) { return operand_bits(bit_cast<float>(sum)); };
    sums.x = half(sums.x) | half(sums.y) << 16, sums.y = half(sums.z) | half(sums.w) << 16;
  }
  sums.x = (sums.x & ~1u) | mark_of(round);
  Share share;
  memcpy(&share, &sums, sizeof share);
  return share;
}

DEVICE void collect_shares(const Share* mailbox, uint4* parts, int round) {
#pragma unroll
  for (int first = 0; first < SHARE_MESSAGES; first += POLLERS) {
    int index = first + threadIdx.x / POLLERS * SHARE_MESSAGES + threadIdx.x % POLLERS;
    float sums[4 * PER_MESSAGE] = {};
    auto add = [&](int, uint4 message) {
      message.x &= ~1u;
      if (PER_MESSAGE == 2) message.z &= ~1u;
      Addends addends = bit_cast<Addends>(message);
#pragma unroll
      for (int j = 0; j < 4 * PER_MESSAGE; j++) sums[j] += widen(addends.value[j]);
    };
    poll<BLOCKS * SHARE_MESSAGES, PARTS * SHARE_MESSAGES, PER_MESSAGE>((const uint4*)mailbox, index, round, add);
#pragma unroll
    for (int j = 0; j < PER_MESSAGE; j++) {
      auto word = [&](int k) { return bit_cast<unsigned>(sums[4 * j + k]); };
      parts[PER_MESSAGE * index + j] = {word(0), word(1), word(2), word(3)};
    }
  }
}

RESIDENT_KERNEL(THREADS) recurrence(const GRID_CONSTANT Job job) {
  Member self(job);
  uint4* dz_operands = (uint4*)shared_memory() + ShareInbox::SHARED_VECTORS;
  Hidden product(
      dz_operands + 2 * DZ_VECTORS, self.weights(job), [](int row) { return row < UNITS ? row : -1; },
      [&](unsigned k) { return self.weight_row(k / BLOCK_UNITS, k % BLOCK_UNITS); });
  ShareInbox inbox((uint4*)shared_memory());
  Share* mailboxes = (Share*)job.mailboxes + (i64)self.group * 2 * BLOCKS * MESSAGES;
  auto mailbox = [&](int round, int rank) { return mailboxes + ((round & 1) * BLOCKS + rank) * MESSAGES; };
  UnitParameters own(job, self.direction, self.unit());
  Columns columns = self.columns(job);
  BackwardCell cells[CELLS] = {};
  Real sums[SUMMED_ROWS] = {};
  int parts_at[CELLS];
#pragma unroll
  for (int i = 0; i < CELLS; i++) {
    self.locate(cells[i], job, i);
    cells[i].dh = cells[i].state(job, job.d_final_hidden);
    cells[i].dc = cells[i].state(job, job.d_final_cell);
    cells[i].load(columns, self.steps - 1);
    cells[i].fill_padding(job, columns);
    parts_at[i] = pinned(4 * self.unit_tile * TILE_VECTORS + result_index(self.row, self.column(i)));
  }
  bool has_cells = self.has_cells();
  constexpr int DZ_STRIDE = 4 * PER_WORD * Hidden::STRIDE;
  int dz_at = pinned(self.column(0) * DZ_STRIDE + 16 * self.unit_tile + self.row);
  int first_tile = uniform(Hidden::first_tile()), share_at = pinned(self.rank * SHARE_VECTORS + Hidden::own_slot());
  // Of each eight lanes, four ask for a gate, two for the output's gradient and two for the cell state.
  int array = self.row % 8;
  const char* prefetched = pinned(array < 4   ? (const char*)(columns.gates + array * UNITS)
                                  : array < 6 ? (const char*)columns.d_output
                                              : (const char*)columns.cells);
  int prefetched_stride = pinned(UNITS * (int)(array < 4   ? 4 * sizeof(Score)
                                               : array < 6 ? sizeof(Score)
                                                           : sizeof(Real)));

  for (int round = 0; round < self.steps; round++) {
    int step = self.steps - 1 - round;
    uint4* operand = dz_operands + (round & 1) * DZ_VECTORS;
#pragma unroll
    for (int i = 0; i < CELLS; i++) {
      if (!has_cells) continue;
      cells[i].retreat(step, own, sums);
#pragma unroll
      for (int gate = 0; gate < 4; gate++)
        store_operand(operand, dz_at + 2 * i * PAIR_WARPS * DZ_STRIDE + gate * BLOCK_UNITS,
                      operand_bits(cells[i].dz[gate]));
      cells[i].load(columns, step - 1);
    }
    __syncthreads();
    product.multiply(operand, [&](int own_tile, int octet, uint4 share) {
      unsigned tile = first_tile + own_tile;
      int index = share_at + tile % UNIT_TILES * TILE_VECTORS + 32 * octet;
      if constexpr (EXCHANGE == THROUGH_L2) {
        store_relaxed(mailbox(round, tile / UNIT_TILES) + index, marked_share(share, round));
      } else {
        inbox.deliver(round, tile / UNIT_TILES, index, share);
      }
    });
#pragma unroll
    for (int i = 0; i < CELLS; i++) {
      cells[i].store_dz(in_row<4>(columns.dz, cells[i].row(step)), cells[i].active(step));
      const char* ahead = strided(prefetched, cells[i].row(step - PREFETCH_STEPS), prefetched_stride);
      if (cells[i].active(step - PREFETCH_STEPS)) prefetch_to_l2(ahead);
    }
    if constexpr (EXCHANGE == THROUGH_L2) collect_shares(mailbox(round, self.rank), inbox.of(round), round);
    inbox.wait(round);
#pragma unroll
    for (int i = 0; i < CELLS; i++) {
      if (!has_cells) continue;
      const float* parts = (const float*)inbox.of(round) + parts_at[i];
      float even = parts[0], odd = PARTS > 1 ? parts[4 * SHARE_VECTORS] : 0;
#pragma unroll
      for (int part = 2; part < PARTS; part++) (part % 2 ? odd : even) += parts[4 * part * SHARE_VECTORS];
      if (cells[i].active(step)) cells[i].dh = even + odd;
    }
  }
#pragma unroll
  for (int i = 0; i < CELLS; i++) {
    cells[i].store_state(job);
    cells[i].store_dz(job.step_dz + cells[i].state_index(job, 4), cells[i].exists && job.step_dz != nullptr);
    // The first cell's sequence gets all of the thread's sums; they are added over the batch anyway.
#pragma unroll
    for (int part = 0; part < SUMMED_ROWS; part++)
      if (cells[i].exists) cells[i].own_sums(job)[part * UNITS] = i == 0 ? sums[part] : 0;
  }
  inbox.close();
}

#endif
