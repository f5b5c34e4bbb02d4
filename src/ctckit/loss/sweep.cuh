// Second pass: alpha and beta. Beta is alpha on the reversed frames and labels, so one routine does both:
//
//   blank[j] = q * (blank[j] + label[j-1])
//   label[j] = p * (label[j] + blank[j] + label[j-1] if it differs from label j)
//
// `sweep_outer` takes both directions from their ends to the middle frame, storing the labels' values.
// `sweep_inner` takes each on through the other's half, and multiplies what is stored there by its own values.
//
// Bound by:  the latency of T dependent steps, so all that a chunk of steps reads is loaded a chunk ahead.
// Owners:    a lane has a pair, a block a strip of pairs of one direction of one sequence.
// Exchange:  label[j-1] comes by shuffle. Each warp runs a chunk behind the one before it, whose last lane's
//            values it finds in shared memory; a block's first warp polls the block before it in global memory.
// Barriers:  one a chunk. Shared slots alternate with the chunk's parity, so a warp writes one set while its
//            follower reads the other.
// Progress:  blocks take their strips in the order in which they start, so the one waited for is running.
#pragma once
#include "score.cuh"

constexpr int CHUNK = DOUBLE ? 8 : 16;
constexpr int RENORMALIZE_EVERY = 8;  // a mantissa then stays within 2^-4 and 2^17
constexpr int MOST_WARPS = 8;
using EdgeBits = Either<DOUBLE, uint4, uint2>::Type;

struct SweepShared {
  // For a warp's step: the blank's emission, and the label value of the pair before its first.
  Pair inputs[MOST_WARPS + 1][2][CHUNK];
  int ticket;
};
static_assert(sizeof(SweepShared) <= SWEEP_SHARED_BYTES);

// Walks an array a frame at a time, in either direction.
template <class T> struct Cursor {
  T* address;
  i64 stride;  // bytes

  DEVICE T* next() {
    T* current = address;
    address = advanced(address, stride);
    return current;
  }
  DEVICE T& at(int step) const { return *(T*)((char*)address + step * stride); }
};

template <bool INNER> struct Walker {
  Pair own;
  bool may_skip, stores;
  // The first three run a chunk ahead, and so up to a chunk past the end: the arrays have margins for that.
  Cursor<const Value> blank_emissions, label_emissions, others_values;
  Cursor<Value> lattice;
  Value coming_blank, coming_label[CHUNK], coming_other[INNER ? CHUNK : 1];

  DEVICE void load_chunk() {
    coming_blank = *blank_emissions.next();  // a lane for each step
#pragma unroll
    for (int step = 0; step < CHUNK; step++) {
      coming_label[step] = *label_emissions.next();
      if constexpr (INNER) coming_other[step] = *others_values.next();
    }
  }

  DEVICE void step(Pair input, Value emission, Value other, Value& onward, bool renormalize) {
    int lane = threadIdx.x % 32;
    Value before;
    before.exponent = __shfl_up_sync(ALL_LANES, own.label.exponent, 1);
    before.mantissa = __shfl_up_sync(ALL_LANES, own.label.mantissa, 1);
    if (lane == 31) onward = own.label;
    Value into_blank = own.blank + (lane == 0 ? input.label : before);
    Value into_label = may_skip ? into_blank : own.blank;
    if (MERGE_REPEATED) into_label = into_label + own.label;
    own = {into_blank * input.blank, into_label * emission};
    if (renormalize) own = {normalized(own.blank), normalized(own.label)};
    Value* cell = lattice.next();
    if (stores) *cell = INNER ? Value{other.mantissa * into_label.mantissa, other.exponent + into_label.exponent} : own.label;
  }

  DEVICE void walk_chunk(bool more, const Pair* __restrict__ inputs, Pair* __restrict__ onward) {
    Value emissions[CHUNK], others[CHUNK] = {};
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
      emissions[i] = coming_label[i];
      if constexpr (INNER) others[i] = coming_other[i];
    }
    if (more) load_chunk();
    Pair coming_input = inputs[0];
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
      Pair input = coming_input;
      if (i + 1 < CHUNK) coming_input = inputs[i + 1];
      step(input, emissions[i], others[i], onward[i].label, i % RENORMALIZE_EVERY == RENORMALIZE_EVERY - 1);
    }
  }

  // Runs once, so a short loop beats unrolled code that would miss the instruction cache. Its loads hit the L1.
  DEVICE void walk_rest(int count, const Pair* __restrict__ inputs, Pair* __restrict__ onward) {
#pragma unroll 1
    for (int i = 0; i < count; i++) {
      Value other = INNER ? others_values.at(i - CHUNK) : zero();
      step(inputs[i], label_emissions.at(i - CHUNK), other, onward[i].label, true);
    }
  }
};

// Waits for the value that the block before wrote, and clears it for the next launch.
DEVICE Value take_edge(EdgeBits* edge, EdgeBits seen) {
  while (bit_cast<Value>(seen).mantissa == 0) {
    still_waiting();
    seen = load_relaxed(edge);
  }
  store_relaxed(edge, EdgeBits{});
  return bit_cast<Value>(seen);
}

template <bool INNER> DEVICE void sweep(const Job& job, int block) {
  SweepShared& shared = *(SweepShared*)shared_memory();
  int strips = job.strips, strip = block % strips, is_beta = block / strips % 2, index = block / strips / 2;
  Sequence sequence(job, index);
  int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32), pair = strip * blockDim.x + threadIdx.x;
  int length = uniform(sequence.length), warps_left = length / 32 + 1 - strip * (int)(blockDim.x / 32);
  int warps = min(warps_left, (int)(blockDim.x / 32));
  if (warps <= 0) return;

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
  walker.stores = has_label && job.lattice != nullptr;
  int label = has_label ? sequence.label(job, position) : 0;
  walker.may_skip = !(MERGE_REPEATED && has_label && pair > 0 && label == sequence.label(job, position - sign));
  const Value* emissions = job.emissions + (index * job.frames + frame) * job.columns;
  const Value* blank = emissions + (emissions_by_class(job) ? job.blank : job.width);
  i64 emission_stride = sign * job.columns * (i64)sizeof(Value);
  walker.blank_emissions = {blank + sign * (lane % CHUNK) * job.columns, CHUNK * emission_stride};
  walker.label_emissions = {has_label ? emissions + (emissions_by_class(job) ? label : position) : blank, emission_stride};
  walker.lattice = {job.lattice + (index * job.window + frame - first) * job.width + position, sign * job.width * (i64)sizeof(Value)};
  walker.others_values = {walker.lattice.address, walker.lattice.stride};
  if (INNER && length == 0) return;
  if (warp < warps && steps > 0) walker.load_chunk();

  EdgeBits* edge_out = (EdgeBits*)job.edges + ((i64)(2 * index + is_beta) * (strips - 1) + strip) * job.edge_stride;
  EdgeBits* edge_in = edge_out - job.edge_stride;
  bool receives = warp == 0 && strip > 0, sends = warp == warps - 1 && warps_left > warps;
  EdgeBits coming_edge = {};
  for (int round = 0; round < ceil_div(steps, CHUNK) + warps - 1; round++) {
    if (round > 0) __syncthreads();
    int chunk = round - warp, count = steps - chunk * CHUNK, own_step = chunk * CHUNK + lane;
    if (chunk < 0 || count <= 0 || warp >= warps) continue;
    Pair *inputs = shared.inputs[warp][chunk % 2], *onward = shared.inputs[warp + 1][chunk % 2];
    bool owns_step = lane < CHUNK && lane < count;
    if (owns_step) {
      inputs[lane].blank = walker.coming_blank;
      if (warp == 0) inputs[lane].label = receives ? take_edge(edge_in + own_step, coming_edge) : zero();
      if (receives && own_step + CHUNK < steps) coming_edge = load_relaxed(edge_in + own_step + CHUNK);
    }
    __syncwarp();
    if (count >= CHUNK) walker.walk_chunk(count > CHUNK, inputs, onward);
    else walker.walk_rest(count, inputs, onward);
    if (!sends) continue;
    __syncwarp();
    if (owns_step) store_relaxed(edge_out + own_step, bit_cast<EdgeBits>(onward[lane].label));
  }
  if (!INNER && pair <= length)
    (is_beta ? job.beta_out : job.alpha_out)[state_index] = Pair{normalized(walker.own.blank), normalized(walker.own.label)};
}

DEVICE int block_in_starting_order(const Job& job) {
  if (job.strips == 1) return blockIdx.x;
  int& ticket = ((SweepShared*)shared_memory())->ticket;
  if (threadIdx.x == 0) ticket = atomicInc(job.counters, gridDim.x - 1);
  __syncthreads();
  return uniform(ticket);
}

RESIDENT_KERNEL(32 * MOST_WARPS) sweep_outer(const GRID_CONSTANT Job job) { sweep<false>(job, block_in_starting_order(job)); }

// Blocks past `sweep_blocks` score a sequence each, which saves a launch.
RESIDENT_KERNEL(32 * MOST_WARPS) sweep_inner(const GRID_CONSTANT Job job) {
  int block = block_in_starting_order(job);
  if (block < job.sweep_blocks) sweep<true>(job, block);
  else if (uniform(threadIdx.x < 32)) score(job, block - job.sweep_blocks);
}
