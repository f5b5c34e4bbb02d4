// The whole recurrence in one launch, with the recurrent weights on the chip throughout, for any cell.
//
// Owners:    a group of BLOCKS blocks takes one direction of SEQUENCES sequences. A block owns BLOCK_UNITS units:
//            their gates' rows of the weights, and their cells. A warp has 16 units of two sequences at a time.
// Forward:   every block sends its h to all, then z = W[own rows] h.
// Backward:  every block computes W[own rows]^T dz, which is a part of every unit's dh, and sends each block its
//            share to add up. That moves half the bytes, or less, that sending dz to all would.
// Bound by:  the latency of a step's exchange, product and cells. Global loads run a step ahead, from lines that
//            were asked into the L2 some steps earlier.
// Barriers:  the exchange (see exchange.cuh) and one block barrier a step, between product and cells. Forwards,
//            another lies between the cells' reading of the sums and the next product. It is the exchange's own,
//            except in a cluster, which takes one while its messages are on their way. Backwards,
//            dz alternates between two buffers, as a warp may still be multiplying when another has its dh.
//            So does dz's scale. The maxima it comes from are read between a barrier of their own and the step's.
// Scales:    if operands are scaled, a block's weights share one power of two. h has one for each sequence,
//            from its initial state; with two states, h is at most 1 after the first step. dz has one for each
//            block, sequence and step, since gradients may be of any size.
// Constants: those of cell.cuh, OPERANDS, BLOCKS, BLOCK_UNITS, SEQUENCES, EXCHANGE, FORWARD_ROW_WARPS,
//            REGISTER_FRAGMENTS, STREAMED_FRAGMENTS, SHORT_MMA, BACKWARD (which kernel), SHARED_BYTES.
#include "rnn/cuda/exchange.cuh"

#define TENSOR_CORE_GRADE (OPERANDS != SPLIT)
#include "rnn/cuda/cell.cuh"

constexpr int UNIT_TILES = BLOCK_UNITS / 16, PAIR_WARPS = WARPS / UNIT_TILES;
constexpr int CELLS = ceil_div(SEQUENCES / 2, PAIR_WARPS);  // of a thread, all of one unit
constexpr int OCTETS = SEQUENCES / 8, TILE_VECTORS = 32 * OCTETS;
constexpr int PREFETCH_STEPS = 4;

template <int TILES, int CHUNKS, int ROW_WARPS>
using Recurrent = Product<TILES, CHUNKS, SEQUENCES, ROW_WARPS, REGISTER_FRAGMENTS, STREAMED_FRAGMENTS>;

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
    if (BACKWARD && TWO_DZ) all.hidden_dz = pinned(all.hidden_dz);
    return all;
  }

  DEVICE const Score* weights(const Job& job) const {
    return direction ? job.second_hidden_weights : job.hidden_weights;
  }
  // Where the row of weights for one of the block's gates starts; -1 for padding.
  DEVICE int weight_row(int gate, int block_unit) const {
    int own_unit = rank * BLOCK_UNITS + block_unit;
    if (GATES % 2 != 0 && (gate >= GATES || block_unit >= BLOCK_UNITS)) return -1;
    return UNITS % BLOCK_UNITS != 0 && own_unit >= UNITS ? -1 : (gate * UNITS + own_unit) * UNITS;
  }
  DEVICE uint4* stream(const Job& job) const {
    return job.streams + (direction * BLOCKS + rank) * STREAMED_FRAGMENTS * THREADS;
  }

  // It borrows the start of shared memory, before anything else is there.
  DEVICE Scale weight_scale(const Job& job) const {
    if (!IS_SCALED) return {};
    const Score* first = weights(job) + rank * BLOCK_UNITS * UNITS;
    int count = min(BLOCK_UNITS, UNITS - rank * BLOCK_UNITS) * UNITS;
    unsigned largest = 0, *of_warps = (unsigned*)shared_memory();
#pragma unroll 16
    for (int i = 0; i < ceil_div(BLOCK_UNITS * UNITS, THREADS); i++)
#pragma unroll
      for (int gate = 0; gate < GATES; gate++) {
        unsigned size = magnitude(widen(first[gate * UNITS * UNITS + min(i * THREADS + (int)threadIdx.x, count - 1)]));
        largest = max(largest, size < magnitude(infinity()) ? size : 0);
      }
    largest = max_over_lanes<32>(largest);
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = largest;
    __syncthreads();
    largest = max_over_lanes<WARPS>(of_warps[threadIdx.x % WARPS]);
    __syncthreads();
    return Scale::of(largest);
  }
};

template <class Cell>
DEVICE void fill_padding(const Cell& cell, const Job& job, const Columns& columns) {
  for (int frame = cell.length; cell.exists && frame < job.steps; frame++) cell.pad(job, columns, frame);
}

#if !BACKWARD

using Gates = Recurrent<GATES * UNIT_TILES, ceil_div(BLOCKS* BLOCK_UNITS, 16 * PER_WORD), FORWARD_ROW_WARPS>;
constexpr int WARP_MESSAGES = 8 / PER_WORD;  // for 16 units of two sequences
constexpr int ROW_MESSAGES = BLOCKS * BLOCK_UNITS / (4 * PER_WORD), MESSAGES = SEQUENCES * ROW_MESSAGES;
// A mailbox has a row for each sequence. The smallest blocks would share its cache lines, which slows a step by a
// tenth, so each of those has its messages together.
constexpr bool BY_BLOCK = EXCHANGE == THROUGH_L2 && BLOCK_UNITS == 16 && SEQUENCES == 8;
using HiddenInbox = Inbox<SEQUENCES * Gates::STRIDE, MESSAGES>;
constexpr int PARTIAL_VECTORS = GATES * UNIT_TILES * TILE_VECTORS, STAGING_VECTORS = WARPS * CELLS * WARP_MESSAGES;
static_assert(16 * (HiddenInbox::SHARED_VECTORS + Gates::DEPTH_WARPS * PARTIAL_VECTORS + STAGING_VECTORS +
                    Gates::SHARED_VECTORS) ==
              SHARED_BYTES);

DEVICE unsigned sent_operand(Real h, int round) {
  bool begins_a_message = EXCHANGE == THROUGH_L2 && threadIdx.x % (4 * PER_WORD) == 0;
  return begins_a_message ? marked_operand(h, mark_of(round)) : operand_bits(h);
}

// For a sequence's initial h, which may be of any size.
DEVICE Scale initial_scale(const Job& job, const Place& place) {
  unsigned largest = magnitude(1);
  bool has_state = job.initial_hidden != nullptr && place.sequence < job.sequences;
  if (RESETS && has_state && place.row_stride > 0 && job.steps > 0) has_state = !job.resets[place.sequence];
  if (IS_SCALED && has_state) {
    const Score* state = job.initial_hidden + place.state_index(job) - place.unit;
#pragma unroll 16
    for (int unit = threadIdx.x % 16; unit < UNITS; unit += 16) largest = max(largest, magnitude(widen(state[unit])));
  }
  return Scale::of(max_over_lanes<16>(largest));
}

RESIDENT_KERNEL(THREADS) recurrence(const GRID_CONSTANT Job job) {
  Member self(job);
  uint4* partials = (uint4*)shared_memory() + HiddenInbox::SHARED_VECTORS;
  uint4* staging = partials + Gates::DEPTH_WARPS * PARTIAL_VECTORS;
  Scale weight_scale = self.weight_scale(job), h_scale = Scale::of(magnitude(1));
  auto place_of = [&](unsigned row, int k) {
    return WeightPlace{self.weight_row(row / 16 % GATES, row / (16 * GATES) * 16 + row % 16), k < UNITS ? k : -1};
  };
  Gates product(staging + STAGING_VECTORS, self.stream(job), {self.weights(job), weight_scale.up, UNITS}, place_of);
  HiddenInbox inbox((uint4*)shared_memory());
  uint4* mailbox = job.mailboxes + (i64)self.group * 2 * MESSAGES;
  Unit own = unit_of(job, self.direction, self.unit());
  Columns columns = self.columns(job);
  ForwardCell cells[CELLS] = {};
  int lane = threadIdx.x % 32, sums_at[CELLS];
  Scale scales[CELLS];
#pragma unroll
  for (int i = 0; i < CELLS; i++) {
    self.locate(cells[i], job, i);
    cells[i].load_state(job);
    cells[i].load(columns, 0);
    scales[i] = initial_scale(job, cells[i]);
    sums_at[i] = pinned(4 * GATES * self.unit_tile * TILE_VECTORS + result_index(self.row, self.column(i)));
  }
  bool has_cells = self.has_cells(), for_backward = job.cells != nullptr;
  const Score* prefetched = pinned(columns.gates + lane % GATES * UNITS);
  int partials_at =
      pinned(Gates::depth_warp() * PARTIAL_VECTORS + Gates::first_tile() * TILE_VECTORS + Gates::own_slot());

  // A warp's h goes through shared memory to be cut into messages; each lane then sends one of them to some blocks.
  constexpr int HALF = WARP_MESSAGES / 2, TILE_STRIDE = BY_BLOCK ? SEQUENCES * HALF : HALF;
  constexpr int DESTINATION_STRIDE = BY_BLOCK ? HALF : EXCHANGE == THROUGH_L2 ? ROW_MESSAGES : Gates::STRIDE;
  int part = lane % WARP_MESSAGES, first_rank = pinned(lane / WARP_MESSAGES);
  int staged_at = pinned(operand_offset(threadIdx.x / 32 * CELLS * 32 + lane)),
      message_at = pinned(threadIdx.x / 32 * CELLS * WARP_MESSAGES + part);
  int destination = pinned((self.column(0) / 2 * 2 + part / HALF) * DESTINATION_STRIDE +
                           (self.rank * UNIT_TILES + self.unit_tile) * TILE_STRIDE + part % HALF);
  auto send_h = [&](int round) {
#pragma unroll
    for (int i = 0; i < CELLS; i++) {
      Real h = cells[i].h * (round == 0 || !TWO_STATES ? scales[i].up : h_scale.up);
      store_operand(staging, staged_at + operand_offset(32 * i), sent_operand(h, round));
    }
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
        unsigned row = BY_BLOCK ? index / HALF % SEQUENCES : index / ROW_MESSAGES;
        unsigned column = BY_BLOCK ? index / TILE_STRIDE * HALF + index % HALF : index % ROW_MESSAGES;
        message.x &= ~1u;
        inbox.of(step)[row * Gates::STRIDE + column] = message;
      });
    if constexpr (EXCHANGE == WITHIN_CLUSTER) __syncthreads();
    inbox.wait(step);
    product.multiply(inbox.of(step), [&](int tile, int octet, const float* sums) {
      partials[partials_at + tile * TILE_VECTORS + 32 * octet] = as_vector(sums);
    });
    __syncthreads();
    if (!has_cells) continue;
#pragma unroll
    for (int i = 0; i < CELLS; i++) {
      Real recurrent[GATES];
#pragma unroll
      for (int j = 0; j < GATES * Gates::DEPTH_WARPS; j++) {
        float part = ((const float*)partials)[sums_at[i] + 4 * (j / GATES * PARTIAL_VECTORS + j % GATES * TILE_VECTORS)];
        recurrent[j % GATES] = j < GATES ? part : recurrent[j % GATES] + part;
      }
#pragma unroll
      for (int gate = 0; IS_SCALED && gate < GATES; gate++) recurrent[gate] *= scales[i].down * weight_scale.down;
      if (TWO_STATES) scales[i].down = h_scale.down;
      cells[i].advance(step, own, recurrent);
    }
    if (step + 1 < self.steps) send_h(step + 1);
#pragma unroll
    for (int i = 0; i < CELLS; i++) {
      cells[i].load(columns, step + 1);
      cells[i].store(columns, step, for_backward);
      const Score* ahead = in_row<SAVED_GATES>(prefetched, cells[i].row(step + PREFETCH_STEPS));
      if (cells[i].active(step + PREFETCH_STEPS)) prefetch_to_l2(ahead);
      if (i == 0) cells[i].prefetch_reset(job.resets, step + PREFETCH_STEPS);  // its line has the neighbours' too
    }
  }
#pragma unroll
  for (int i = 0; i < CELLS; i++) {
    fill_padding(cells[i], job, columns);
    cells[i].store_state(job);
  }
  inbox.close();
}

#else

constexpr int DZ_CHUNKS = ceil_div(GATES * UNIT_TILES, PER_WORD);  // an odd number of gates may leave room for zeros
using Hidden = Recurrent<BLOCKS * UNIT_TILES, DZ_CHUNKS, WARPS>;
constexpr int SHARE_VECTORS = UNIT_TILES * TILE_VECTORS, MESSAGES = BLOCKS * SHARE_VECTORS;
// Through the L2 the bytes count, so a layer of halves rounds its shares to halves, and two fill a message.
constexpr int PER_MESSAGE = EXCHANGE == THROUGH_L2 && OPERANDS == HALVES ? 2 : 1;
using Share = Either<PER_MESSAGE == 2, uint2, uint4>::Type;
// Polling threads add shares up as they come, and leave fewer parts than there are blocks.
constexpr int SHARE_MESSAGES = SHARE_VECTORS / PER_MESSAGE, POLLERS = smaller(SHARE_MESSAGES, THREADS);
constexpr int PARTS = EXCHANGE == THROUGH_L2 ? THREADS / POLLERS : BLOCKS;
using ShareInbox = Inbox<PARTS * SHARE_VECTORS, MESSAGES>;
constexpr int DZ_VECTORS = SEQUENCES * Hidden::STRIDE;
struct DzScales {
  float undoing[2][SEQUENCES];  // what a round's products are multiplied by
  unsigned largest[SEQUENCES][UNIT_TILES];
};
static_assert(16 * (ShareInbox::SHARED_VECTORS + 2 * DZ_VECTORS + Hidden::SHARED_VECTORS) +
                  IS_SCALED * sizeof(DzScales) ==
              SHARED_BYTES);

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
    for (int j = 0; j < PER_MESSAGE; j++) parts[PER_MESSAGE * index + j] = as_vector(sums + 4 * j);
  }
}

RESIDENT_KERNEL(THREADS) recurrence(const GRID_CONSTANT Job job) {
  Member self(job);
  uint4* dz_operands = (uint4*)shared_memory() + ShareInbox::SHARED_VECTORS;
  DzScales& scales = *(DzScales*)(dz_operands + 2 * DZ_VECTORS + Hidden::SHARED_VECTORS);
  Scale weight_scale = self.weight_scale(job);
  auto place_of = [&](int row, unsigned k) {
    return WeightPlace{row < UNITS ? row : -1, self.weight_row(k / BLOCK_UNITS, k % BLOCK_UNITS)};
  };
  Hidden product(dz_operands + 2 * DZ_VECTORS, self.stream(job), {self.weights(job), weight_scale.up}, place_of);
  ShareInbox inbox((uint4*)shared_memory());
  Share* mailboxes = (Share*)job.mailboxes + (i64)self.group * 2 * BLOCKS * MESSAGES;
  auto mailbox = [&](int round, int rank) { return mailboxes + ((round & 1) * BLOCKS + rank) * MESSAGES; };
  Unit own = unit_of(job, self.direction, self.unit());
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
    fill_padding(cells[i], job, columns);
    parts_at[i] = pinned(4 * self.unit_tile * TILE_VECTORS + result_index(self.row, self.column(i)));
  }
  bool has_cells = self.has_cells();
  constexpr int DZ_STRIDE = 4 * PER_WORD * Hidden::STRIDE;
  int dz_at = pinned(operand_offset(self.column(0) * DZ_STRIDE + 16 * self.unit_tile + self.row));
  int first_tile = uniform(Hidden::first_tile()), share_at = pinned(self.rank * SHARE_VECTORS + Hidden::own_slot());
  // Of each eight lanes, four ask for a saved value, two for the output's gradient and two for the cell state.
  int array = self.row % 8;
  const char* prefetched = pinned(array < 4   ? (const char*)(columns.gates + array * UNITS)
                                  : array < 6 ? (const char*)columns.d_output
                                              : (const char*)columns.cells);
  int prefetched_stride = pinned(UNITS * (int)(array < 4   ? SAVED_GATES * sizeof(Score)
                                               : array < 6 ? sizeof(Score)
                                                           : sizeof(Real)));

  for (int round = 0; round < self.steps; round++) {
    int step = self.steps - 1 - round;
    uint4* operand = dz_operands + (round & 1) * DZ_VECTORS;
    unsigned largest[CELLS] = {};
#pragma unroll
    for (int i = 0; i < CELLS; i++) {
      if (!has_cells) continue;
      cells[i].retreat(step, own, sums);
      if constexpr (IS_SCALED) {
        auto size = [&](int gate) { return fabs(cells[i].hidden_dz(gate % GATES)); };
        largest[i] = max_over_lanes<16>(magnitude(fmax(fmax(size(0), size(1)), fmax(size(2), size(3)))));
        if (UNIT_TILES > 1 && self.row == 0) scales.largest[self.column(i)][self.unit_tile] = largest[i];
      }
      cells[i].load(columns, step - 1);
    }
    if (IS_SCALED && UNIT_TILES > 1) __syncthreads();
#pragma unroll
    for (int i = 0; i < CELLS; i++) {
      if (!has_cells) continue;
#pragma unroll
      for (int tile = 0; IS_SCALED && UNIT_TILES > 1 && tile < UNIT_TILES; tile++)
        largest[i] = max(largest[i], scales.largest[self.column(i)][tile]);
      Scale scale = Scale::of(largest[i]);
      if (IS_SCALED && self.unit_tile + self.row == 0)
        scales.undoing[round & 1][self.column(i)] = scale.down * weight_scale.down;
#pragma unroll
      for (int gate = 0; gate < DZ_CHUNKS * PER_WORD / UNIT_TILES; gate++)
        store_operand(operand, dz_at + operand_offset(2 * i * PAIR_WARPS * DZ_STRIDE + gate * BLOCK_UNITS),
                      gate < GATES ? operand_bits(cells[i].hidden_dz(gate % GATES) * scale.up) : 0);
    }
    __syncthreads();
    float undoing[OCTETS][2];
#pragma unroll
    for (int j = 0; j < 2 * OCTETS; j++)
      undoing[j / 2][j % 2] = IS_SCALED ? scales.undoing[round & 1][j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2] : 1;
    product.multiply(operand, [&](int own_tile, int octet, float* sums) {
#pragma unroll
      for (int j = 0; IS_SCALED && j < 4; j++) sums[j] *= undoing[octet][j % 2];
      uint4 share = as_vector(sums);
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
      cells[i].store_dz(columns, cells[i].row(step), cells[i].active(step));
      const char* ahead = strided(prefetched, cells[i].row(step - PREFETCH_STEPS), prefetched_stride);
      if (cells[i].active(step - PREFETCH_STEPS)) prefetch_to_l2(ahead);
      if (i == 0) cells[i].prefetch_reset(job.resets, step - PREFETCH_STEPS);  // its line has the neighbours' too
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
      if (cells[i].active(step)) cells[i].dh = RESETS && cells[i].was_fresh ? 0 : even + odd;
    }
  }
#pragma unroll
  for (int i = 0; i < CELLS; i++) {
    cells[i].store_state(job);
    if (cells[i].exists && job.initial_hidden != nullptr) cells[i].store_step_dz(job);
    // The first cell's sequence gets all of the thread's sums; they are added over the batch anyway.
#pragma unroll
    for (int part = 0; part < SUMMED_ROWS; part++)
      if (cells[i].exists) cells[i].own_sums(job)[part * UNITS] = i == 0 ? sums[part] : 0;
  }
  inbox.close();
}

#endif
