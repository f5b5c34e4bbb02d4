// All of a beam search's round on the GPU but its products. records.py describes the requests and the answers.
//
// pack_weights   puts each layer's two matrices side by side, so that a layer is one product, and pads every row.
//                A GRU needs its two sums apart, so its hidden weights get rows of their own.
// take_requests  copies the requests from the host's memory, and writes each step's embeddings and old h as operands.
// advance_cells  turns a layer's sums into the new state, and writes h as the next product's operand.
// activate_rows  keeps each step's projection in its slot, and writes the joint's operands.
// answer_rows    writes a row's softmax and its likeliest labels into the host's memory.
//
// Owners:    a block has one row of weights, one step, or one row of the joint. No step writes a slot that a step of
//            the same round starts from, and a row reads a new slot's projection from the sums.
// Barriers:  take_requests has one between copying its step and reading it. In answer_rows each warp hands in its
//            best label through shared memory; the places alternate, so one barrier a label suffices.
// Bound by:  the host, which issues nine launches a round and then waits.
// Constants: those of transducer_search/cuda/network.cuh, and JOINT_ACTIVATION.
#define TENSOR_CORE_GRADE false
#define GROUP 32
#define UNROLL 1
#include "output_layer/cuda/activation.cuh"
#include "runtime/cuda/softmax.cuh"
#include "transducer_search/cuda/network.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32;
constexpr int PROJECTION = LAYERS, JOINT = LAYERS + 1;  // the products after the layers'
constexpr bool KEEPS_SUMS_APART = GATES == 3;
constexpr int GATE_ROWS = GATES * UNITS, STATE_SIZE = 2 * LAYERS * UNITS + JOINT_SIZE;
constexpr int LISTED = 0, BLANK = 1, FIRST_DURATION = 2, FIRST_LISTED = FIRST_DURATION + (DURATIONS ? DURATIONS : 1);

struct StepRequest {
  int target, source, labels[CONTEXT];
};

struct alignas(16) RowRequest {
  int frame, slot, step, answer;
};

struct Job {
  const Score* encoded;
  i64 sequence_stride, frame_stride;
  const Score *embedding, *projection, *projection_bias, *joint, *joint_bias;
  const LayerWeights* layers;
  i64 blank, most_tokens;
  Integers allowed;
  double token_threshold;

  const StepRequest* all_steps;  // these three are in the host's memory
  const RowRequest* all_rows;
  double* answers;
  i64 step_count, row_count, answer_stride;

  Real* states;  // for each slot of each sequence: h and c of each layer, and then the projected output
  i64 slot_count;
  Score *packed, *operands;  // product after product
  i64 capacity;              // of a product's operands, in rows
  Real* sums;
  StepRequest* steps;
  RowRequest* rows;
  i64 layer;
};

DEVICE constexpr int padded(int size) { return ceil_div(size, 8) * 8; }
DEVICE constexpr int inputs_of(int layer) { return layer == 0 ? FIRST_INPUTS : UNITS; }

DEVICE constexpr int rows_of(int product) {
  if (product == JOINT) return padded(CLASSES + DURATIONS);
  return padded(product == PROJECTION ? JOINT_SIZE : GATE_ROWS * (1 + KEEPS_SUMS_APART));
}

DEVICE constexpr int depth_of(int product) {
  if (product == JOINT) return padded(JOINT_SIZE);
  return padded(product == PROJECTION ? UNITS : inputs_of(product) + IS_RECURRENT * UNITS);
}

DEVICE Score* operand_of(const Job& job, int product, int row) {
  i64 before = 0;
  for (int earlier = 0; earlier < product; earlier++) before += depth_of(earlier);
  return job.operands + before * job.capacity + (i64)row * depth_of(product);
}

DEVICE Real* state_of(const Job& job, int slot) { return job.states + (i64)slot * STATE_SIZE; }

DEVICE Score weight_at(const Job& job, int product, i64 row, int k) {
  const Score zero = narrow(0);
  if (product == JOINT) return row < CLASSES + DURATIONS && k < JOINT_SIZE ? job.joint[row * JOINT_SIZE + k] : zero;
  if (product == PROJECTION) return row < JOINT_SIZE && k < UNITS ? job.projection[row * UNITS + k] : zero;
  if (k < inputs_of(product)) {
    int column = row < GATE_ROWS ? input_column(product, row, k) : -1;
    return column < 0 ? zero : job.layers[product].input[row * input_row_length(product) + column];
  }
  i64 hidden_row = row - KEEPS_SUMS_APART * GATE_ROWS, unit = k - inputs_of(product);
  bool is_there = IS_RECURRENT && hidden_row >= 0 && hidden_row < GATE_ROWS && unit < UNITS;
  return is_there ? job.layers[product].hidden[hidden_row * UNITS + unit] : zero;
}

KERNEL(THREADS) pack_weights(const GRID_CONSTANT Job job) {
  int product = 0, row = blockIdx.x;
  Score* packed = job.packed;
  for (; row >= rows_of(product); product++) {
    packed += (i64)rows_of(product) * depth_of(product);
    row -= rows_of(product);
  }
  packed += (i64)row * depth_of(product);
  for (int k = threadIdx.x; k < depth_of(product); k += THREADS) packed[k] = weight_at(job, product, row, k);
}

KERNEL(THREADS) take_requests(const GRID_CONSTANT Job job) {
  int number = blockIdx.x;
  i64 row = (i64)number * THREADS + threadIdx.x;
  if (row < job.row_count) job.rows[row] = job.all_rows[row];
  if (number >= job.step_count) return;
  StepRequest& step = *(StepRequest*)shared_memory();
  if (threadIdx.x < sizeof(step) / 4) {
    int word = ((const int*)(job.all_steps + number))[threadIdx.x];
    ((int*)&step)[threadIdx.x] = ((int*)(job.steps + number))[threadIdx.x] = word;
  }
  __syncthreads();

  for (int k = threadIdx.x; k < FIRST_INPUTS; k += THREADS) {
    i64 label = step.labels[k / EMBEDDING_SIZE];
    operand_of(job, 0, number)[k] = label < 0 ? narrow(0) : job.embedding[label * EMBEDDING_SIZE + k % EMBEDDING_SIZE];
  }
  for (int product = 0; product <= PROJECTION; product++) {
    int first = product == PROJECTION ? UNITS : inputs_of(product);
    bool has_h = IS_RECURRENT && product < LAYERS && step.source >= 0;
    for (int unit = threadIdx.x; first + unit < depth_of(product); unit += THREADS) {
      Real h = has_h && unit < UNITS ? state_of(job, step.source)[2 * product * UNITS + unit] : 0;
      operand_of(job, product, number)[first + unit] = narrow(h);
    }
  }
}

KERNEL(THREADS) advance_cells(const GRID_CONSTANT Job job) {
  int number = blockIdx.x, layer = job.layer, target = job.steps[number].target, source = job.steps[number].source;
  LayerWeights weights = job.layers[layer];
  const Real* sums = job.sums + (i64)number * rows_of(0);
  Real* cells = state_of(job, target) + 2 * layer * UNITS;
  for (int unit = threadIdx.x; unit < UNITS; unit += THREADS) {
    Real input[GATES], recurrent[GATES], unused[SAVED_GATES];
#pragma unroll
    for (int gate = 0; gate < GATES; gate++) {
      input[gate] = sums[gate * UNITS + unit];
      recurrent[gate] = KEEPS_SUMS_APART ? sums[GATE_ROWS + gate * UNITS + unit] : 0;
    }
    Real c = source < 0 ? 0 : state_of(job, source)[(2 * layer + 1) * UNITS + unit];
    Unit cell(weights.input_bias, weights.hidden_bias, weights.peepholes, unit);
    Real h = cell.advance(input, recurrent, c, unused);
    cells[unit] = h;
    cells[UNITS + unit] = c;
    operand_of(job, layer + 1, number)[unit] = narrow(h);
  }
}

// Every step has a row, so there are blocks enough for the steps.
KERNEL(THREADS) activate_rows(const GRID_CONSTANT Job job) {
  int number = blockIdx.x;
  RowRequest row = job.rows[number];
  auto projected = [&](i64 step, int k) {
    return job.sums[step * rows_of(PROJECTION) + k] + bias_at(job.projection_bias, k);
  };
  auto kept = [&](int slot) { return state_of(job, slot) + (STATE_SIZE - JOINT_SIZE); };
  const Score* frame = job.encoded + row.slot / job.slot_count * job.sequence_stride + row.frame * job.frame_stride;
  Score* operand = operand_of(job, JOINT, number);
  for (int k = threadIdx.x; k < depth_of(JOINT); k += THREADS) {
    if (k >= JOINT_SIZE) {
      operand[k] = narrow(0);
      continue;
    }
    Real predicted = row.step < 0 ? kept(row.slot)[k] : projected(row.step, k);
    operand[k] = narrow(activate_joint(predicted + widen(frame[k])));
    if (number < job.step_count) kept(job.steps[number].target)[k] = projected(number, k);
  }
}

// A class and its logit. Of two with the same logit, the lower class comes first.
struct Label {
  Real logit;
  int token;

  DEVICE bool precedes(const Label& other) const {
    return logit > other.logit || (logit == other.logit && token < other.token);
  }
};

struct Exchange {
  Real tops[WARPS], sums[WARPS];
  Label bests[2][WARPS];
};

DEVICE Label best_of_block(Label own, Label (&of_warps)[WARPS]) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    Label other{__shfl_xor_sync(ALL_LANES, own.logit, distance), __shfl_xor_sync(ALL_LANES, own.token, distance)};
    if (other.precedes(own)) own = other;
  }
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = own;
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < WARPS; warp++)
    if (of_warps[warp].precedes(own)) own = of_warps[warp];
  return own;
}

DEVICE double normalizer_of(const Softmax& softmax) { return softmax.top + log((double)softmax.sum); }

DEVICE Real logit_of(const Job& job, int row) {
  return job.sums[(i64)blockIdx.x * rows_of(JOINT) + row] + bias_at(job.joint_bias, row);
}

// A thread seldom holds more than two of a row's likeliest labels, so it seldom reads its classes again.
struct TwoLabels {
  Label first{-infinity(), CLASSES}, second{-infinity(), CLASSES};
};

// Reads this thread's classes, and returns the first labels among them that come after `bound`.
template <bool ADDS_THEM>
DEVICE TwoLabels best_after(const Job& job, Label bound, Softmax& softmax) {
  constexpr int AT_ONCE = smaller(ceil_div(CLASSES, THREADS), 12);  // loads in flight
  TwoLabels best;
  for (int first = threadIdx.x; first < CLASSES; first += AT_ONCE * THREADS) {
    Real logits[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
      logits[i] = first + i * THREADS < CLASSES ? logit_of(job, first + i * THREADS) : -infinity();
    if (ADDS_THEM) softmax.add(logits);
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      Label label{logits[i], first + i * THREADS};
      if (!(label.logit > best.second.logit) || label.token == job.blank) continue;
      if (!(ADDS_THEM || bound.precedes(label)) || !job.allowed.get(label.token, 1)) continue;
      bool is_first = label.logit > best.first.logit;
      best.second = is_first ? best.first : label;
      best.first = is_first ? label : best.first;
    }
  }
  return best;
}

KERNEL(THREADS) answer_rows(const GRID_CONSTANT Job job) {
  Exchange& exchange = *(Exchange*)shared_memory();
  double* answer = job.answers + job.rows[blockIdx.x].answer * job.answer_stride;
  Softmax classes, durations;
  TwoLabels own = best_after<true>(job, Label{}, classes);
  bool has_second = true;
  classes.join_lanes();
  if (threadIdx.x % 32 == 0)
    exchange.tops[threadIdx.x / 32] = classes.top, exchange.sums[threadIdx.x / 32] = classes.sum;
  Label best = best_of_block(own.first, exchange.bests[0]);
  int lane = threadIdx.x % 32;
  classes = lane < WARPS ? Softmax{exchange.tops[lane], exchange.sums[lane]} : Softmax{};
  classes.join_lanes();
  for (int index = lane; index < DURATIONS; index += 32) {
    Real logit[] = {logit_of(job, CLASSES + index)};
    durations.add(logit);
  }
  durations.join_lanes();
  double normalizer = normalizer_of(classes), timing = DURATIONS ? normalizer_of(durations) : 0;
  bool is_sound = fabs(normalizer + timing) < infinity();

  // Each word of the answer is written by the thread of its number, so that few packets cross the bus.
  Real blank = logit_of(job, job.blank);
  double floor = fmax(best.logit, blank) - job.token_threshold, word = 0;
  if (threadIdx.x == BLANK) word = blank - normalizer;
  int duration = (int)threadIdx.x - FIRST_DURATION;
  if (duration >= 0 && duration < DURATIONS) word = logit_of(job, CLASSES + duration) - timing;
  int listed = 0;
  for (; is_sound && listed < job.most_tokens && best.logit >= floor && best.logit > -infinity(); listed++) {
    int place = FIRST_LISTED + 2 * listed;
    if (threadIdx.x == place % THREADS) (place < THREADS ? word : answer[place]) = best.token;
    if (threadIdx.x == (place + 1) % THREADS)
      (place + 1 < THREADS ? word : answer[place + 1]) = best.logit - normalizer;
    if (own.first.token == best.token) {
      if (has_second) own.first = own.second;
      else own = best_after<false>(job, best, classes);
      has_second = !has_second;
    }
    best = best_of_block(own.first, exchange.bests[(listed + 1) % 2]);
  }
  if (threadIdx.x == LISTED) word = is_sound ? listed : -1;
  if (threadIdx.x < FIRST_LISTED + 2 * listed) answer[threadIdx.x] = word;
}
