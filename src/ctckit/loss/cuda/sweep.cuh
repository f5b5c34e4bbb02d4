// Second pass: alpha and beta. Beta is alpha on the reversed frames and labels, so one routine does both:
//
//   blank[j] = q * (blank[j] + label[j-1])
//   label[j] = p * (label[j] + blank[j] + label[j-1] if it differs from label j)
//
// `sweep_outer` takes both directions from their ends to the middle frame, storing the labels' values.
// `sweep_inner` takes each on through the other's half, and multiplies what is stored there by its own values.
//
// A label's first frame is the number of frames at which it has not yet begun. So the delay penalty is a factor on each
// state's emissions, by how many labels are still to begin (or, for a negative penalty, have begun).
//
// Bound by:  the latency of T dependent steps, so all that a step reads is loaded well ahead.
// Owners:    a lane has a pair, a block a strip of pairs of one direction of one sequence.
// Exchange:  label[j-1] comes by shuffle. Each warp runs a chunk behind the one before it, whose last lane's
//            values it finds in shared memory; a block's first warp polls the block before it in global memory.
// Barriers:  one a chunk. Shared slots alternate with the chunk's parity, so a warp writes one set while its
//            follower reads the other.
// Progress:  blocks take their strips in the order in which they start, so the one waited for is running.
#pragma once
#include "loss/cuda/score.cuh"

constexpr int CHUNK = DOUBLE ? 8 : 16;
constexpr int MOST_WARPS = 8;
using EdgeBits = Either<DOUBLE, uint4, uint2>::Type;

struct SweepShared {
  // For a warp's step: the blank's emission, and the label value of the pair before its first.
  Pair inputs[MOST_WARPS + 1][2][CHUNK];
  int ticket;
};
static_assert(sizeof(SweepShared) <= SWEEP_SHARED_BYTES);

// Walks an array in global memory, in either direction.
template <class T>
struct Cursor {
  T* address;
  i64 stride;  // bytes

  DEVICE T* next() {
    T* current = address;
    address = advanced(address, stride);
    return current;
  }
  DEVICE T* at(int steps) const { return advanced(address, steps * stride); }
};

// One lane's pair, and what it reads and writes on its way.
template <bool INNER>
struct Walker {
  Pair own, delay;
  bool may_skip, stores;
  // The first two run a chunk ahead, and so up to a chunk past the end: the arrays have margins for that.
  Cursor<const Value> label_emissions, others_values;
  Cursor<Value> lattice;
  Value emissions[2][CHUNK], others[2][CHUNK];  // by the chunk's parity

  DEVICE void load_chunk(int parity) {
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
      emissions[parity][i] = *label_emissions.next();
      if constexpr (INNER) others[parity][i] = *others_values.next();
    }
  }

  // A long lattice has left the L2, and memory is more than a chunk away (308 against 227 us for T = 4000 and
  // L = 1000, on an H200). Four lanes share a sector, so each asks for every fourth step.
  DEVICE void prefetch_others() const {
    Cursor<const Value> ahead = {others_values.at(threadIdx.x % 4), 4 * others_values.stride};
#pragma unroll
    for (int i = 0; i < CHUNK; i += 4) prefetch_to_l2(ahead.next());
  }

  DEVICE void step(Pair input, Value emission, Value other, Value& onward) {
    int lane = threadIdx.x % 32;
    Value before;
    before.exponent = __shfl_up_sync(ALL_LANES, own.label.exponent, 1);
    before.mantissa = __shfl_up_sync(ALL_LANES, own.label.mantissa, 1);
    if (lane == 31) onward = own.label;
    Value into_blank = own.blank + (lane == 0 ? input.label : before);
    Value into_label = may_skip ? into_blank : own.blank;
    if (MERGE_REPEATED) into_label = into_label + own.label;
    if (DELAYED) input.blank = input.blank * delay.blank, emission = emission * delay.label;
    own = {into_blank * input.blank, into_label * emission};
    Value* cell = lattice.next();
    Value product = {other.mantissa * into_label.mantissa, other.exponent + into_label.exponent};
    if (stores) *cell = INNER ? product : own.label;
  }

  // Within half a chunk a mantissa stays between 2^-8 and 2^21.
  DEVICE void normalize() { own = {normalized(own.blank), normalized(own.label)}; }

  // A warp can only wait for loads in batches, and a wait for this chunk's might include the next chunk's. So
  // those all start after the first step.
  template <int PARITY, class Fetch>
  DEVICE void walk_chunk(const Pair* __restrict__ inputs, Pair* __restrict__ onward, bool more, Fetch fetch) {
    Pair coming_input = inputs[0];
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
      Pair input = coming_input;
      if (i + 1 < CHUNK) coming_input = inputs[i + 1];
      step(input, emissions[PARITY][i], others[PARITY][i], onward[i].label);
      // The branch also pins the loads here; the assembler would otherwise spread them over the chunk.
      if (i == 0 && more) {
        fetch(), load_chunk(1 - PARITY);
        if (INNER) prefetch_others();
      }
      if ((i + 1) % (CHUNK / 2) == 0) normalize();
    }
  }

  // Runs once, so a short loop beats unrolled code that would miss the instruction cache. Its loads hit the L1.
  DEVICE void walk_rest(int count, const Pair* __restrict__ inputs, Pair* __restrict__ onward) {
    label_emissions.address = label_emissions.at(-CHUNK), others_values.address = others_values.at(-CHUNK);
#pragma unroll 1
    for (int i = 0; i < count; i++) {
      step(inputs[i], *label_emissions.next(), INNER ? *others_values.next() : zero(), onward[i].label);
      normalize();
    }
  }
};

// What a warp's steps need from outside it. Lane i fetches it for step i of each chunk, a chunk ahead.
struct Feed {
  Cursor<const Value> blank_emissions;
  Cursor<EdgeBits> edge_in, edge_out;
  bool is_first_warp, receives, sends;
  Value blank;
  EdgeBits edge;

  DEVICE void prepare(int steps_left, Pair* inputs) {
    int lane = threadIdx.x % 32;
    Value from_before = zero();
    if (receives) {
      EdgeBits* slot = edge_in.next();
      if (lane < min(steps_left, CHUNK)) {
        while (bit_cast<Value>(edge).mantissa == 0) still_waiting(), edge = load_relaxed(slot);
        from_before = bit_cast<Value>(edge);
        store_relaxed(slot, EdgeBits{});  // for the next launch
      }
    }
    if (lane < CHUNK) inputs[lane].blank = blank;
    if (lane < CHUNK && is_first_warp) inputs[lane].label = from_before;
    __syncwarp();
  }

  DEVICE void fetch(int steps_after) {
    blank = *blank_emissions.next();
    if (receives && (int)threadIdx.x % 32 < min(steps_after, CHUNK)) edge = load_relaxed(edge_in.address);
  }

  DEVICE void pass_on(int steps_left, const Pair* onward) {
    if (!sends) return;
    int lane = threadIdx.x % 32;
    __syncwarp();
    EdgeBits* slot = edge_out.next();
    if (lane < min(steps_left, CHUNK)) store_relaxed(slot, bit_cast<EdgeBits>(onward[lane].label));
  }
};

template <int PARITY, bool INNER>
DEVICE void take_chunk(Walker<INNER>& walker, Feed& feed, Pair (*inputs)[2][CHUNK], int& steps_left) {
  feed.prepare(steps_left, inputs[0][PARITY]);
  walker.template walk_chunk<PARITY>(inputs[0][PARITY], inputs[1][PARITY], steps_left > CHUNK,
                                     [&] { feed.fetch(steps_left - CHUNK); });
  feed.pass_on(steps_left, inputs[1][PARITY]);
  steps_left -= CHUNK;
  __syncthreads();
}

template <bool INNER>
DEVICE void sweep(const Job& job, int block) {
  SweepShared& shared = *(SweepShared*)shared_memory();
  int strips = job.strips, strip = block % strips, is_beta = block / strips % 2, index = block / strips / 2;
  Extent sequence(job, index);
  int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32), pair = strip * blockDim.x + threadIdx.x;
  int length = uniform(sequence.length), warps_left = length / 32 + 1 - strip * (int)(blockDim.x / 32);
  int warps = min(warps_left, (int)(blockDim.x / 32));
  if (warp >= warps || (INNER && length == 0)) return;

  int first = min(is_beta ? job.beta_start : job.alpha_start, (i64)sequence.frames);
  int end = min(first + job.window, (i64)sequence.frames), middle = min(max(sequence.frames / 2, first), end);
  bool upper_half = is_beta != INNER;
  int low = job.halves && upper_half ? middle : first, high = job.halves && !upper_half ? middle : end;
  int steps = uniform(high - low), frame = is_beta ? high - 1 : low, sign = is_beta ? -1 : 1;

  Walker<INNER> walker = {};
  const Pair* state_in = INNER ? (is_beta ? job.beta_out : job.alpha_out) : is_beta ? job.beta_in : job.alpha_in;
  i64 state_index = index * (job.width + 1) + pair;
  walker.own = state_in != nullptr && pair <= length ? state_in[state_index] : Pair{zero(), zero()};
  if (state_in == nullptr && pair == 0) walker.own.blank = {1, 0};
  // What a lane with no label computes reaches no pair that exists.
  bool has_label = pair < length;
  int position = !has_label ? 0 : is_beta ? length - 1 - pair : pair;
  if (DELAYED) {
    auto factor = [&](int begun) {
      return value_of_log(job.delay_penalty * (job.delay_penalty > 0 ? begun - length : begun));
    };
    walker.delay = {factor(is_beta ? length - min(pair, length) : min(pair, length)), factor(position + has_label)};
  }
  walker.stores = has_label && job.lattice != nullptr;
  int label = has_label ? sequence.label(job, position) : 0;
  walker.may_skip = !(MERGE_REPEATED && has_label && pair > 0 && label == sequence.label(job, position - sign));
  const Value* emissions = job.emissions + (index * job.frames + frame) * job.columns;
  const Value* blank = emissions + (emissions_by_class(job) ? job.blank : job.width);
  i64 emission_stride = sign * job.columns * (i64)sizeof(Value);
  walker.label_emissions = {has_label ? emissions + (emissions_by_class(job) ? label : position) : blank,
                            emission_stride};
  walker.lattice = {job.lattice + (index * job.window + frame - first) * job.width + position,
                    sign * job.width * (i64)sizeof(Value)};
  walker.others_values = {walker.lattice.address, walker.lattice.stride};

  Feed feed = {};
  EdgeBits* edges = (EdgeBits*)job.edges + ((i64)(2 * index + is_beta) * (strips - 1) + strip) * job.edge_stride + lane;
  feed.blank_emissions = {blank + sign * (lane % CHUNK) * job.columns, CHUNK * emission_stride};
  feed.edge_in = {edges - job.edge_stride, CHUNK * sizeof(EdgeBits)}, feed.edge_out = {edges, CHUNK * sizeof(EdgeBits)};
  feed.is_first_warp = warp == 0, feed.receives = warp == 0 && strip > 0;
  feed.sends = warp == warps - 1 && warps_left > warps;
  if (steps > 0) feed.blank = *feed.blank_emissions.next(), walker.load_chunk(0);

  // Every warp passes the same number of barriers: one for each chunk, and one for each other warp.
#pragma unroll 1
  for (int lag = 0; lag < warp; lag++) __syncthreads();
  int parity = steps / CHUNK % 2;  // of the last chunk, which is not whole
  while (steps >= CHUNK) {
    take_chunk<0>(walker, feed, shared.inputs + warp, steps);
    if (steps < CHUNK) break;
    take_chunk<1>(walker, feed, shared.inputs + warp, steps);
  }
  feed.prepare(steps, shared.inputs[warp][parity]);
  walker.walk_rest(steps, shared.inputs[warp][parity], shared.inputs[warp + 1][parity]);
  feed.pass_on(steps, shared.inputs[warp + 1][parity]);
  if (!INNER && pair <= length) (is_beta ? job.beta_out : job.alpha_out)[state_index] = walker.own;
#pragma unroll 1
  for (int lead = warp + 1; lead < warps; lead++) __syncthreads();
}

DEVICE int block_in_starting_order(const Job& job) {
  if (job.strips == 1) return blockIdx.x;
  int& ticket = ((SweepShared*)shared_memory())->ticket;
  if (threadIdx.x == 0) ticket = atomicInc(job.counters, gridDim.x - 1);
  __syncthreads();
  return uniform(ticket);
}

RESIDENT_KERNEL(32 * MOST_WARPS) sweep_outer(const GRID_CONSTANT Job job) {
  sweep<false>(job, block_in_starting_order(job));
}

// Blocks past `sweep_blocks` score a sequence each, which saves a launch.
RESIDENT_KERNEL(32 * MOST_WARPS) sweep_inner(const GRID_CONSTANT Job job) {
  int block = block_in_starting_order(job);
  if (block < job.sweep_blocks) sweep<true>(job, block);
  else if (uniform(threadIdx.x < 32)) score(job, block - job.sweep_blocks);
}
