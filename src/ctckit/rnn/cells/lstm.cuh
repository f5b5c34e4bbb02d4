// One LSTM cell, forwards and backwards, and where its values live. Every tier of kernels uses it.
//
//   i = gate(z_i + p_i * c')    f = gate(z_f + p_f * c')    g = candidate(z_g)
//   c = f * c' + i * g          o = output_gate(z_o + p_o * c)    h = o * state(c)
//
// Step s of a sequence is its frame s, or length - 1 - s when running backwards.
// Constants: DTYPE, UNITS, DIRECTIONS, PEEPHOLES, and GATE, CANDIDATE, STATE, OUTPUT_GATE (activations).
#pragma once
#include "rnn/cells/activation.cuh"

constexpr int SUMMED_ROWS = 7;

struct Job {
  i64 steps, sequences, reverse;
  Integers lengths;
  const Score *hidden_weights, *input_bias, *hidden_bias, *peepholes;
  const Score *second_hidden_weights, *second_input_bias, *second_hidden_bias, *second_peepholes;
  const Score* initial_hidden;  // states are (D, B, H)
  const Real* initial_cell;
  Score* gates;   // (T, B, D, 4, H): the input's projection, replaced by the activated gates if `cells` is set
  Real* cells;    // (T, B, D, H): the state that each step started from; null for inference
  Score* output;  // (T, B, D, H)
  Score* final_hidden;
  Score* final_cell;

  const Score *d_output, *d_final_hidden, *d_final_cell;
  Score* dz;       // shaped like gates
  Score* step_dz;  // (D, B, 4, H): the latest step's, so in the end each sequence's first
  Real* sums;      // (B, D, SUMMED_ROWS, H): for the biases, then the peepholes
  Score* d_initial_hidden;
  Real* d_initial_cell;
  Score* d_vectors;  // for totals.cu

  i64 first_group;  // for persistent.cu
  uint4 *mailboxes, *streams;
  i64 step, turn;           // for stepwise.cu
  Real *product, *carried;  // the recurrent product, and c or its gradient
  i64 projection;           // the size of a projected h, or 0
  Score *projected, *projected_steps;  // h or its gradient: the latest (D, B, P), and all (T, B, D, P)
  const Score *given_projected, *d_projected_output;  // the initial h or the final one's gradient; the output's

  i64 inputs;  // for one_step.cu
  const Score *x, *input_weights, *second_input_weights;
};

// 0 for a sequence that does not exist, -1 for a length out of range.
DEVICE int length_of(const Job& job, int sequence) {
  if (sequence >= job.sequences) return 0;
  i64 given = job.lengths.get(sequence, job.steps);
  return (u64)given <= job.steps ? given : -1;
}

struct UnitParameters {
  Real bias[4] = {}, peephole[3] = {};

  DEVICE UnitParameters(const Job& job, int direction, int unit) {
    if (unit >= UNITS) return;
    const Score* input_bias = direction ? job.second_input_bias : job.input_bias;
    const Score* hidden_bias = direction ? job.second_hidden_bias : job.hidden_bias;
#pragma unroll
    for (int gate = 0; gate < 4; gate++) {
      int index = gate * UNITS + unit;
      if (input_bias != nullptr) bias[gate] = widen(input_bias[index]) + widen(hidden_bias[index]);
      if (PEEPHOLES && gate < 3) peephole[gate] = widen((direction ? job.second_peepholes : job.peepholes)[index]);
    }
  }

  DEVICE Real peep(int gate, Real factor, Real sum) const { return PEEPHOLES ? fma(peephole[gate], factor, sum) : sum; }
};

// Four neighbouring units own four elements in each gate's block of a row. Where the size allows, each unit saves
// its own four activated gates in one of those places, as a single vector.
constexpr bool SAVES_VECTORS = UNITS % 4 == 0;
struct alignas(4 * sizeof(Score)) SavedGates {
  Score gate[4];
};

// One unit's part of the arrays that have a row for each frame, sequence and direction.
struct Columns {
  Score *gates, *saved, *output, *dz;
  const Score* d_output;
  Real* cells;

  DEVICE Columns(const Job& job, int unit)
      : gates(job.gates + unit),
        saved(SAVES_VECTORS ? job.gates + unit % 4 * UNITS + unit / 4 * 4 : gates),
        output(job.output + unit),
        dz(job.dz + unit),
        d_output(job.d_output + unit),
        cells(job.cells + unit) {}
};

template <int BLOCKS_A_ROW = 1, class T>
DEVICE T* in_row(T* column, int row) {
  return strided(column, row, BLOCKS_A_ROW * UNITS * sizeof(T));
}

// One unit of one direction of one sequence. A cell that only pads a tile does not exist, and touches no memory.
struct Place {
  int sequence, direction, unit;
  int length, first_row, row_stride;
  bool exists, bad_length;

  DEVICE void locate(const Job& job, int its_sequence, int its_direction, int its_unit, bool wanted = true) {
    sequence = its_sequence, direction = its_direction, unit = its_unit;
    exists = wanted && sequence < job.sequences && unit < UNITS;
    int given = exists ? length_of(job, sequence) : 0;
    bad_length = given < 0, length = max(given, 0);
    bool backwards = direction == 1 || job.reverse;
    first_row = row_of_frame(job, backwards ? length - 1 : 0);
    row_stride = (backwards ? -DIRECTIONS : DIRECTIONS) * (int)job.sequences;
  }

  DEVICE bool active(int step) const { return (unsigned)step < (unsigned)length; }
  DEVICE int row(int step) const { return first_row + step * row_stride; }
  DEVICE int row_of_frame(const Job& job, int frame) const {
    return (frame * (int)job.sequences + sequence) * DIRECTIONS + direction;
  }
  DEVICE i64 state_index(const Job& job, int blocks = 1) const {
    return (direction * job.sequences + sequence) * blocks * UNITS + unit;
  }
  template <class T>
  DEVICE Real state(const Job& job, const T* states) const {
    return exists && states != nullptr ? widen(states[state_index(job)]) : 0;
  }
};

struct ForwardCell : Place {
  Real h, c, old_c, activated[4];
  Score projected[4];  // left as it was loaded, so that nothing waits for it before it is needed

  DEVICE void load(const Columns& columns, int step) {
    const Score* gates = in_row<4>(columns.gates, row(step));
#pragma unroll
    for (int gate = 0; gate < 4; gate++)
      if (active(step)) projected[gate] = gates[gate * UNITS];
  }

  DEVICE void advance(int step, const UnitParameters& own, const Real (&recurrent)[4]) {
    Real z[4];
#pragma unroll
    for (int gate = 0; gate < 4; gate++) z[gate] = recurrent[gate] + (widen(projected[gate]) + own.bias[gate]);
    old_c = c;
    activated[0] = activate<GATE>(own.peep(0, c, z[0]));
    activated[1] = activate<GATE>(own.peep(1, c, z[1]));
    activated[2] = activate<CANDIDATE>(z[2]);
    Real new_c = fma(activated[0], activated[2], activated[1] * c);
    activated[3] = activate<OUTPUT_GATE>(own.peep(2, new_c, z[3]));
    Real new_h = activated[3] * activate<STATE>(new_c);
    if (active(step)) c = new_c, h = new_h;
  }

  // The warp must have met since its lanes loaded this step, because they overwrite one another's projections.
  DEVICE void store(const Columns& columns, int step, bool for_backward) const {
    Score *output = in_row(columns.output, row(step)), *saved = in_row<4>(columns.saved, row(step));
    Real* cell = in_row(columns.cells, row(step));
    if (active(step)) *output = narrow(h);
    if (!(active(step) && for_backward)) return;
    *cell = old_c;
    SavedGates all = {narrow(activated[0]), narrow(activated[1]), narrow(activated[2]), narrow(activated[3])};
    if (SAVES_VECTORS) *(SavedGates*)saved = all;
#pragma unroll
    for (int gate = 0; !SAVES_VECTORS && gate < 4; gate++) saved[gate * UNITS] = all.gate[gate];
  }

  DEVICE void pad(const Job& job, const Columns& columns, int frame) const {
    *in_row(columns.output, row_of_frame(job, frame)) = narrow(bad_length ? not_a_number() : 0);
  }

  DEVICE void store_state(const Job& job) const {
    if (!exists) return;
    job.final_hidden[state_index(job)] = narrow(bad_length ? not_a_number() : h);
    job.final_cell[state_index(job)] = narrow(bad_length ? not_a_number() : c);
  }
};

struct BackwardCell : Place {
  Real dh, dc, old_c, dz[4];                                      // dh leaves out the output's own gradient
  Either<sizeof(Score) == 2, uint2, SavedGates>::Type activated;  // halves stay packed until they are needed
  Score d_output;

  DEVICE void load(const Columns& columns, int step, bool has_output = true) {
    const Score *saved = in_row<4>(columns.saved, row(step)), *upstream = in_row(columns.d_output, row(step));
    const Real* cell = in_row(columns.cells, row(step));
    if (!active(step)) return;
    using Packed = decltype(activated);
    if (SAVES_VECTORS) activated = *(const Packed*)saved;
    else activated = bit_cast<Packed>(SavedGates{saved[0], saved[UNITS], saved[2 * UNITS], saved[3 * UNITS]});
    if (has_output) d_output = *upstream;
    old_c = *cell;
  }

  // Computes dz, which is 0 outside the sequence, and takes dc back a step.
  DEVICE void retreat(int step, const UnitParameters& own, Real (&sums)[SUMMED_ROWS]) {
    SavedGates all = bit_cast<SavedGates>(activated);
    Real i = widen(all.gate[0]), f = widen(all.gate[1]), g = widen(all.gate[2]), o = widen(all.gate[3]);
    Real c = fma(i, g, f * old_c), state = activate<STATE>(c), d_hidden = dh + widen(d_output);
    dz[3] = d_hidden * (state * slope<OUTPUT_GATE>(o));
    Real d_new = own.peep(2, dz[3], fma(d_hidden, o * slope<STATE>(state), dc));
    dz[0] = d_new * (g * slope<GATE>(i));
    dz[1] = d_new * (old_c * slope<GATE>(f));
    dz[2] = d_new * (i * slope<CANDIDATE>(g));
    if (active(step)) dc = own.peep(0, dz[0], own.peep(1, dz[1], d_new * f));
#pragma unroll
    for (int gate = 0; gate < 4; gate++) dz[gate] = active(step) ? dz[gate] : 0, sums[gate] += dz[gate];
    if (PEEPHOLES)
      sums[4] = fma(dz[0], old_c, sums[4]), sums[5] = fma(dz[1], old_c, sums[5]), sums[6] = fma(dz[3], c, sums[6]);
  }

  DEVICE void store_dz(Score* to, bool wanted) const {
#pragma unroll
    for (int gate = 0; gate < 4; gate++)
      if (wanted) to[gate * UNITS] = narrow(dz[gate]);
  }

  // For when dz is 0.
  DEVICE void pad(const Job& job, const Columns& columns, int frame) const {
    store_dz(in_row<4>(columns.dz, row_of_frame(job, frame)), true);
  }

  DEVICE Real* own_sums(const Job& job) const {
    return job.sums + ((i64)sequence * DIRECTIONS + direction) * SUMMED_ROWS * UNITS + unit;
  }

  DEVICE void store_state(const Job& job) const {
    if (exists && job.d_initial_hidden != nullptr) job.d_initial_hidden[state_index(job)] = narrow(dh);
    if (exists && job.d_initial_cell != nullptr) job.d_initial_cell[state_index(job)] = dc;
  }
};
