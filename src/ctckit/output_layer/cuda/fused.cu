// On Hopper, the product that makes a tile's logits, with the pass over them done while they are in registers.
// So they are never rounded to 16 bits, and forwards they never reach memory.
//
//   fused_read:    each row's softmax over a block of classes, and its picks there. merge_softmax joins the blocks.
//   fused_slopes:  what make_slopes writes, and its sums for the bias.
//
// Bound by:  the tensor cores.
// Owners:    a thread block takes one block of ROWS by CLASSES logits after another. One thread fetches the operands by
//            the bulk copy engine; three helper warps look up what each row needs, and carry the slopes out; and two
//            warpgroups multiply, each for half of the rows. The blocks of a cluster have other rows of the same
//            classes, and each fetches its share of the weight for all.
// Barriers:  a stage is `filled` when its bytes have arrived, and `emptied` when every multiplying warp of the cluster
//            has read it. The helpers signal `prepared` once they have carried out the last block and written the next
//            one's rows; the multiplying warps signal `finished` once they have read those and written their slopes.
// Constants: CLUSTER, and those of output_layer.cu.
#include "output_layer/cuda/picks.cuh"
#include "runtime/cuda/hopper.cuh"

constexpr int ROWS = 128, CLASSES = FUSED_CLASSES, DEPTH = 64;  // DEPTH halves are one swizzled line of 128 bytes
constexpr int HELPERS = 3, MULTIPLIERS = 8, ALL_THREADS = 32 * (1 + HELPERS + MULTIPLIERS);

struct Values {
  TensorMap hidden, weight;  // each in boxes of ROWS by DEPTH
};

struct Stage {
  Score hidden[ROWS * DEPTH], weight[CLASSES * DEPTH];
};

struct RowNotes {
  int node;                // or -1
  int first_label, label;  // the first of `chosen` that is not below this block's classes, and its class
  Normalizer softmax;
  Real upstream;
};

template <bool SLOPES>
struct Shared {
  static constexpr int STAGES = SLOPES ? 3 : 4;
  Stage stages[STAGES];
  alignas(16) Score slopes[SLOPES ? ROWS : 1][CLASSES + PER_VECTOR];  // padded, so that a warp's stores meet in no bank
  alignas(8) Real bias[CLASSES];
  RowNotes rows[ROWS];
  u64 filled[STAGES], emptied[STAGES], prepared, finished;
};
constexpr int STAGE_ALIGNMENT = 1024;
static_assert(sizeof(Shared<true>) + STAGE_ALIGNMENT <= SHARED_BYTES && sizeof(Shared<false>) + STAGE_ALIGNMENT <= SHARED_BYTES);

// A block of logits. Its row counts from the tile's first, and its column from the chunk's.
struct Block {
  int row, column;
};

// Calls `visit(block, parity)` for each of this thread block's. Neighbours in time share the larger operand.
template <class Visit>
DEVICE void for_each_block(const Job& job, Visit visit) {
  int bands = ceil_div(job.tile_rows, CLUSTER * ROWS), strips = ceil_div(job.chunk_outputs, CLASSES), parity = 0;
  bool by_bands = job.chunk_outputs > job.tile_rows;
#pragma unroll 1
  for (int task = blockIdx.x / CLUSTER; task < bands * strips; task += gridDim.x / CLUSTER, parity ^= 1) {
    int band = by_bands ? task % bands : task / strips;
    // Turning a band's strips shares the narrow last one out among the thread blocks.
    int strip = by_bands ? task / bands : (task + band / (gridDim.x / CLUSTER)) % strips;
    visit(Block{(band * CLUSTER + (int)blockIdx.x % CLUSTER) * ROWS, strip * CLASSES}, parity);
  }
}

template <int STAGES>
struct Ring {
  int stage = 0, parity = 0;
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

template <bool SLOPES>
DEVICE void fetch_operands(const Job& job, const Values& maps, Shared<SLOPES>& shared) {
  Ring<Shared<SLOPES>::STAGES> ring;
  for_each_block(job, [&](Block block, int) {
    for (int unit = 0; unit < job.units; unit += DEPTH, ring.advance()) {
      Stage& stage = shared.stages[ring.stage];
      u64* filled = shared.filled + ring.stage;
      barrier_wait(shared.emptied + ring.stage, ring.parity ^ 1);
      barrier_expect(filled, sizeof(Stage));
      copy_box<1>(stage.hidden, &maps.hidden, unit, block.row, filled);
      for (int box = blockIdx.x % CLUSTER; box < CLASSES / ROWS; box += CLUSTER)
        copy_box<CLUSTER>(stage.weight + box * ROWS * DEPTH, &maps.weight, unit, block.column + box * ROWS, filled);
    }
  });
}

// ---- The helpers. Each has a run of a block's rows.

constexpr int HELPER_ROWS = ceil_div(ROWS, HELPERS), LANE_ROWS = ceil_div(HELPER_ROWS, 32);
constexpr int LANE_CLASSES = ceil_div(CLASSES, 32 * HELPERS);

// A lane's part of what a block needs. It waits in registers until the block before has ended.
struct Lookup {
  RowNotes rows[LANE_ROWS];
  Score bias[LANE_CLASSES];
};

// A lane's row of this number, or -1.
DEVICE int helped_row(int helper, int number) {
  int row = helper * HELPER_ROWS + 32 * number + threadIdx.x % 32;
  return row < min((helper + 1) * HELPER_ROWS, ROWS) ? row : -1;
}

DEVICE int helped_column(int helper, int number) { return 32 * (HELPERS * number + helper) + threadIdx.x % 32; }

// Each loop's loads are in flight together.
template <bool SLOPES>
DEVICE Lookup look_up(const Job& job, Block block, int helper) {
  Lookup found;
  int low = job.first_class + block.column;
#pragma unroll
  for (int k = 0; k < LANE_CLASSES; k++) {
    int output = low + helped_column(helper, k);
    found.bias[k] = output < job.classes ? job.bias[output] : narrow(-infinity());
  }
#pragma unroll
  for (int k = 0; k < LANE_ROWS; k++) {
    int row = helped_row(helper, k);
    found.rows[k] = {row >= 0 && block.row < job.tile_rows ? node_at(job, block.row + row) : -1, 0, NO_CLASS, {0, 0}, 0};
  }
#pragma unroll
  for (RowNotes& notes : found.rows)
    if (SLOPES && notes.node >= 0) notes.softmax = job.softmax[notes.node], notes.upstream = upstream_of(job, Node(job, notes.node));
#pragma unroll
  for (RowNotes& notes : found.rows) {
    if (notes.node < 0) continue;
    Node node(job, notes.node);
    notes.first_label = first_label_from(job, node, low);
    if (notes.first_label < job.picks - 1) notes.label = node.chosen(job)[notes.first_label];
  }
  return found;
}

template <bool SLOPES>
DEVICE void publish(Shared<SLOPES>& shared, const Lookup& found, int helper) {
#pragma unroll
  for (int k = 0; k < LANE_CLASSES; k++)
    if (helped_column(helper, k) < CLASSES) shared.bias[helped_column(helper, k)] = widen(found.bias[k]);
#pragma unroll
  for (int k = 0; k < LANE_ROWS; k++)
    if (helped_row(helper, k) >= 0) shared.rows[helped_row(helper, k)] = found.rows[k];
}

// Waits for a block's slopes, writes the picks' over them, and stores them with their sums.
DEVICE void carry_out(const Job& job, Shared<true>& shared, Block block, int helper, int parity) {
  int lane = threadIdx.x % 32, first_row = helper * HELPER_ROWS, end_row = min(first_row + HELPER_ROWS, ROWS);
  int column = block.column + lane * PER_VECTOR;
  bool has_rows = block.row < job.tile_rows, has_columns = has_rows && column < job.chunk_width;
  Totals* totals = (Totals*)(job.bias_sums + (block.row / ROWS * HELPERS + helper) * job.chunk_width + column);
  Totals sums = has_columns ? *totals : Totals{};
  barrier_wait(&shared.finished, parity);

  int low = job.first_class + block.column, high = min((i64)low + CLASSES, job.first_class + job.chunk_outputs);
  bool has_others = (job.blank >= low && job.blank < high) || job.classes < high;
  for (int row = first_row + lane; row < end_row; row += 32) {
    const RowNotes& notes = shared.rows[row];
    if (notes.node < 0 || (notes.label >= high && !has_others)) continue;
    for_coefficients(job, Node(job, notes.node), notes.first_label, low, high, [&](int output, Real coefficient) {
      shared.slopes[row][output - low] = narrow(coefficient * notes.upstream);
    });
  }
  __syncwarp();

  if (!has_columns) return;
  Score* target = job.logits + (block.row + first_row) * job.chunk_width + column;
#pragma unroll 4
  for (int row = first_row; row < end_row; row++, target += job.chunk_width) {
    Vector slopes = load_vector(shared.slopes[row] + lane * PER_VECTOR);
    *(uint4*)target = bit_cast<uint4>(slopes);
#pragma unroll
    for (int i = 0; i < PER_VECTOR; i++) sums.values[i] += widen(slopes.values[i]);
  }
  *totals = sums;
}

template <bool SLOPES>
DEVICE void help(const Job& job, Shared<SLOPES>& shared, int helper) {
  Block last;
  int last_parity = -1;
  auto finish_last = [&] {
    if (last_parity < 0) return;
    if constexpr (SLOPES) carry_out(job, shared, last, helper, last_parity);
    else barrier_wait(&shared.finished, last_parity);
    __syncwarp();
  };
  for_each_block(job, [&](Block block, int parity) {
    Lookup found = look_up<SLOPES>(job, block, helper);
    finish_last();
    publish(shared, found, helper);
    barrier_arrive(&shared.prepared);
    last = block, last_parity = parity;
  });
  finish_last();
}

// ---- The multiplying warps. Sum i of a thread is in its row i / 2 % 2, at column 8 * (i / 4) + 2 * (lane % 4) + i % 2.

DEVICE int own_row(int which) { return (threadIdx.x / 32 - 1 - HELPERS) * 16 + threadIdx.x % 32 / 4 + 8 * which; }
DEVICE int own_column(int group) { return 8 * group + 2 * (threadIdx.x % 4); }

template <int WIDTH, bool SLOPES>
DEVICE void multiply(const Job& job, Shared<SLOPES>& shared, Ring<Shared<SLOPES>::STAGES>& ring, float (&sums)[WIDTH / 2]) {
  auto release = [&](int stage) {
    if (threadIdx.x % 32 < CLUSTER) barrier_arrive_at(threadIdx.x % 32, shared.emptied + stage);
  };
  int last_stage = -1, first_row = own_row(0) / 64 * 64;
#pragma unroll 1
  for (int unit = 0; unit < job.units; unit += DEPTH, ring.advance()) {
    Stage& stage = shared.stages[ring.stage];
    barrier_wait(shared.filled + ring.stage, ring.parity);
    begin_products(sums);
#pragma unroll
    for (int k = 0; k < DEPTH; k += 16)
      warpgroup_product(sums, Operand<Score>::at(stage.hidden + first_row * DEPTH + k),
                        Operand<Score>::at(stage.weight + k));
    end_products<1>(sums);
    if (last_stage >= 0) release(last_stage);
    last_stage = ring.stage;
  }
  wait_for_products(sums);
  release(last_stage);
}

// A tree of selections, since an index that is not a constant would move the sums out of the registers.
template <int COUNT, int FIRST, int SIZE>
DEVICE Real sum_at(const float (&sums)[SIZE], int which, int index) {
  if constexpr (COUNT == 1) return sums[FIRST / 2 * 4 + 2 * which + FIRST % 2];
  else return selected(index & COUNT / 2, sum_at<COUNT / 2, FIRST + COUNT / 2>(sums, which, index), sum_at<COUNT / 2, FIRST>(sums, which, index));
}

// Stores the products of a row's picks and extras in this block. merge_softmax adds their biases.
template <int SIZE>
DEVICE void keep_picks(const Job& job, const RowNotes& notes, int low, const float (&sums)[SIZE], int which) {
  int high = min(low + 2 * SIZE, (int)job.outputs), place = notes.first_label, label = notes.label;
  int extra = max(low, (int)job.classes);
  bool has_blank = job.blank >= low && job.blank < high;
  while (notes.node >= 0 && (label < high || has_blank || extra < high)) {
    int output, entry;
    if (label < high) {
      output = label, entry = ++place;
      label = place < job.picks - 1 ? Node(job, notes.node).chosen(job)[place] : NO_CLASS;
    } else if (has_blank) {
      output = job.blank, entry = 0, has_blank = false;
    } else {
      output = extra, entry = job.picks + extra++ - job.classes;
    }
    int column = output - low;
    Real product = sum_at<SIZE / 2, 0>(sums, which, column / 8 * 2 + column % 2);
    if (column / 2 % 4 == threadIdx.x % 4) job.picked[notes.node * job.record + entry] = product;
  }
}

template <int SIZE>
DEVICE void read_block(const Job& job, Shared<false>& shared, Block block, float (&sums)[SIZE]) {
#pragma unroll
  for (int which = 0; which < 2; which++) keep_picks(job, shared.rows[own_row(which)], block.column, sums, which);
  __syncwarp();

  Real tops[2] = {-infinity(), -infinity()}, shifts[2], totals[2] = {};
#pragma unroll
  for (int i = 0; i < SIZE; i++) {
    sums[i] += shared.bias[own_column(i / 4) + i % 2];
    tops[i / 2 % 2] = fmax(tops[i / 2 % 2], sums[i]);
  }
#pragma unroll
  for (int which = 0; which < 2; which++) {
    for (int distance = 1; distance < 4; distance *= 2)
      tops[which] = fmax(tops[which], __shfl_xor_sync(ALL_LANES, tops[which], distance));
    shifts[which] = tops[which] == -infinity() ? 0 : tops[which];
  }
#pragma unroll
  for (int i = 0; i < SIZE; i++) totals[i / 2 % 2] += exponential(sums[i] - shifts[i / 2 % 2]);
#pragma unroll
  for (int which = 0; which < 2; which++) {
    Real total = sum_over_lanes<4>(totals[which]);
    if (threadIdx.x % 4 == 0 && block.row < job.tile_rows)
      job.parts[block.column / CLASSES * job.tile_rows + block.row + own_row(which)] = {tops[which], total};
  }
}

template <int SIZE>
DEVICE void write_block(Shared<true>& shared, const float (&sums)[SIZE]) {
  Normalizer softmax[2];
#pragma unroll
  for (int which = 0; which < 2; which++) {
    const RowNotes& notes = shared.rows[own_row(which)];
    softmax[which] = {notes.softmax.shift, notes.softmax.factor * notes.upstream};
  }
#pragma unroll
  for (int group = 0; group < SIZE / 4; group++) {
    Real bias[2] = {shared.bias[own_column(group)], shared.bias[own_column(group) + 1]};
#pragma unroll
    for (int which = 0; which < 2; which++) {
      const float* pair = sums + 4 * group + 2 * which;
      *(unsigned*)(shared.slopes[own_row(which)] + own_column(group)) =
          narrow_pair(dense_slope(pair[0] + bias[0], softmax[which]), dense_slope(pair[1] + bias[1], softmax[which]));
    }
  }
}

template <int WIDTH, bool SLOPES>
DEVICE void take_block(const Job& job, Shared<SLOPES>& shared, Ring<Shared<SLOPES>::STAGES>& ring, Block block, int parity) {
  float sums[WIDTH / 2] = {};  // if undefined, they would hold their registers through the whole kernel
  multiply<WIDTH>(job, shared, ring, sums);
  barrier_wait(&shared.prepared, parity);
  if constexpr (SLOPES) write_block(shared, sums);
  else read_block(job, shared, block, sums);
  barrier_arrive(&shared.finished);
}

template <bool SLOPES>
DEVICE void run(const Job& job, const Values& maps) {
  char* start = shared_memory();
  Shared<SLOPES>& shared = *(Shared<SLOPES>*)(start + -shared_address(start) % STAGE_ALIGNMENT);
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < Shared<SLOPES>::STAGES; stage++)
      barrier_init(shared.filled + stage), barrier_init(shared.emptied + stage, CLUSTER * MULTIPLIERS);
    barrier_init(&shared.prepared, 32 * HELPERS), barrier_init(&shared.finished, 32 * MULTIPLIERS);
  }
  sync_cluster();

  int warp = uniform(threadIdx.x / 32);
  if (warp <= HELPERS) {
    give_registers<72>();
    if (warp > 0) help(job, shared, warp - 1);
    else if (threadIdx.x == 0) fetch_operands(job, maps, shared);
    __syncwarp();
    sync_cluster();  // no block may leave while another can still signal it
  } else {
    take_registers<216>();
    Ring<Shared<SLOPES>::STAGES> ring;
    for_each_block(job, [&](Block block, int parity) {
      if (job.chunk_outputs - block.column > CLASSES / 2) take_block<CLASSES>(job, shared, ring, block, parity);
      else take_block<CLASSES / 2>(job, shared, ring, block, parity);
    });
    sync_cluster();
  }
}

RESIDENT_KERNEL(ALL_THREADS) fused_read(const GRID_CONSTANT Job job, const GRID_CONSTANT Values maps) { run<false>(job, maps); }
RESIDENT_KERNEL(ALL_THREADS) fused_slopes(const GRID_CONSTANT Job job, const GRID_CONSTANT Values maps) { run<true>(job, maps); }
