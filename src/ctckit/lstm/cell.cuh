// One LSTM cell, forwards and backwards, and where its values live. Both tiers of kernels use it.
//
//   i = gate(z_i + p_i * c')    f = gate(z_f + p_f * c')    g = candidate(z_g)
//   c = f * c' + i * g          o = output_gate(z_o + p_o * c)    h = o * state(c)
//
// Step s of a sequence is its frame s, or length - 1 - s when running backwards. From its length on, step s
// writes the zeros of frame s.
// Constants: DTYPE, UNITS, DIRECTIONS, PEEPHOLES, and GATE, CANDIDATE, STATE, OUTPUT_GATE (activations).
#pragma once
#include "common.cuh"

enum Activation { SIGMOID, TANH, RELU, LINEAR, HARD_SIGMOID };
constexpr int SUMS = 7;

struct Job {
  i64 steps, sequences, reverse;
  Integers lengths;
  const Score *hidden_weights, *input_bias, *hidden_bias, *peepholes;
  const Score *second_hidden_weights, *second_input_bias, *second_hidden_bias, *second_peepholes;
  const Score* initial_hidden;  // states are (D, B, H)
  const Real* initial_cell;
  Score* gates;   // (T, B, D, 4, H): the input's projection, replaced by the activated gates if `cells` is set
  Real* cells;    // (T, B, D, H); null for inference
  Score* output;  // (T, B, D, H)
  Score* final_hidden;
  Real* final_cell;

  const Score *d_output, *d_final_hidden;
  const Real* d_final_cell;
  Score* dz;       // shaped like gates
  Score* step_dz;  // (D, B, 4, H): the latest step's, so in the end each sequence's first; may be null
  Real* sums;      // (B, D, SUMS, H): for the biases, then the peepholes
  Score* d_initial_hidden;
  Real* d_initial_cell;

  i64 first_group;  // for persistent.cu
  uint4* mailboxes;
  i64 step;  // for stepwise.cu
  Real *product, *carried_dc;
};

DEVICE float sigmoid(float x) { return fast_reciprocal(1 + exponential(-x)); }
DEVICE double sigmoid(double x) { return 1 / (1 + exp(-x)); }

template <int KIND> DEVICE Real activate(Real x) {
  if (KIND == SIGMOID) return sigmoid(x);
  if (KIND == RELU) return x < 0 ? 0 : x;
  if (KIND == LINEAR) return x;
  if (KIND == HARD_SIGMOID) return x < (Real)-2.5 ? 0 : x > (Real)2.5 ? 1 : fma(x, (Real)0.2, (Real)0.5);
  if (DOUBLE) return tanh(x);
  Real far = fma(fast_reciprocal(1 + fast_exp2(x * (2 * LOG2_E))), -2.f, 1.f);
  if (sizeof(Score) == 2) return far;
  // That form is only exact to 1e-7 absolutely, which float32 would notice near 0.
  Real square = x * x, series = fma(fma(square, (Real)(-17. / 315), (Real)(2. / 15)), square, (Real)(-1. / 3));
  return square < (Real)0.03 ? fma(series * square, x, x) : far;
}

// The derivative, from the activation's output.
template <int KIND> DEVICE Real slope(Real y) {
  if (KIND == SIGMOID) return fma(-y, y, y);
  if (KIND == TANH) return fma(-y, y, (Real)1);
  if (KIND == RELU) return y > 0;
  if (KIND == HARD_SIGMOID) return y > 0 && y < 1 ? (Real)0.2 : 0;
  return 1;
}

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

// One unit of one direction of one sequence. A cell that only pads a tile does not exist, and touches no memory.
struct Place {
  int sequence, direction, unit, length;
  bool exists, backwards;

  DEVICE void locate(const Job& job, int its_sequence, int its_direction, int its_unit, bool wanted = true) {
    sequence = its_sequence, direction = its_direction, unit = its_unit;
    exists = wanted && sequence < job.sequences && unit < UNITS;
    length = exists ? length_of(job, sequence) : 0;
    backwards = direction == 1 || job.reverse;
  }

  DEVICE bool active(int step) const { return (unsigned)step < (unsigned)max(length, 0); }
  DEVICE i64 state_index(const Job& job, int blocks = 1) const {
    return (direction * job.sequences + sequence) * blocks * UNITS + unit;
  }
  DEVICE i64 index(const Job& job, int step, int blocks = 1) const {
    int row = (backwards && step < length ? length - 1 - step : step) * (int)job.sequences + sequence;
    return (i64)row * (DIRECTIONS * blocks * UNITS) + (direction * blocks * UNITS + unit);
  }
  template <class T> DEVICE Real state(const Job& job, const T* states) const {
    return exists && states != nullptr ? widen(states[state_index(job)]) : 0;
  }
};

struct ForwardCell : Place {
  Real h, c, activated[4];
  Score projected[4];  // left as it was loaded, so that nothing waits for it before it is needed

  DEVICE void load(const Job& job, int step) {
    if (!active(step)) return;
    const Score* gates = job.gates + index(job, step, 4);
#pragma unroll
    for (int gate = 0; gate < 4; gate++) projected[gate] = gates[gate * UNITS];
  }

  DEVICE void advance(int step, const UnitParameters& own, const Real (&recurrent)[4]) {
    Real z[4];
#pragma unroll
    for (int gate = 0; gate < 4; gate++) z[gate] = recurrent[gate] + (widen(projected[gate]) + own.bias[gate]);
    activated[0] = activate<GATE>(own.peep(0, c, z[0]));
    activated[1] = activate<GATE>(own.peep(1, c, z[1]));
    activated[2] = activate<CANDIDATE>(z[2]);
    Real new_c = fma(activated[0], activated[2], activated[1] * c);
    activated[3] = activate<OUTPUT_GATE>(own.peep(2, new_c, z[3]));
    Real new_h = activated[3] * activate<STATE>(new_c);
    if (active(step)) c = new_c, h = new_h;
  }

  DEVICE void store(const Job& job, int step) const {
    if (!exists) return;
    i64 at = index(job, step);
    job.output[at] = narrow(active(step) ? h : length < 0 ? not_a_number() : 0);
    if (job.cells == nullptr || !active(step)) return;
    job.cells[at] = c;
    Score* gates = job.gates + index(job, step, 4);
#pragma unroll
    for (int gate = 0; gate < 4; gate++) gates[gate * UNITS] = narrow(activated[gate]);
  }

  DEVICE void store_state(const Job& job) const {
    if (!exists) return;
    job.final_hidden[state_index(job)] = narrow(length < 0 ? not_a_number() : h);
    job.final_cell[state_index(job)] = length < 0 ? not_a_number() : c;
  }
};

struct BackwardCell : Place {
  Real c, old_c, dc, d_final_h, dz[4];
  Score activated[4], d_output;

  DEVICE void load(const Job& job, int step) {
    if (!active(step)) return;
    const Score* gates = job.gates + index(job, step, 4);
#pragma unroll
    for (int gate = 0; gate < 4; gate++) activated[gate] = gates[gate * UNITS];
    d_output = job.d_output[index(job, step)];
    old_c = step > 0 ? job.cells[index(job, step - 1)] : state(job, job.initial_cell);
  }

  // Computes dz from the recurrent gradient of h, and takes c and dc back a step.
  DEVICE void retreat(int step, const UnitParameters& own, Real dh, Real (&sums)[SUMS]) {
    Real i = widen(activated[0]), f = widen(activated[1]), g = widen(activated[2]), o = widen(activated[3]);
    Real state = activate<STATE>(c);
    dh = (step == length - 1 ? d_final_h : dh) + widen(d_output);
    dz[3] = dh * (state * slope<OUTPUT_GATE>(o));
    Real d_new = own.peep(2, dz[3], fma(dh, o * slope<STATE>(state), dc));
    dz[0] = d_new * (g * slope<GATE>(i));
    dz[1] = d_new * (old_c * slope<GATE>(f));
    dz[2] = d_new * (i * slope<CANDIDATE>(g));
    if (!active(step)) {
      dz[0] = dz[1] = dz[2] = dz[3] = 0;
      return;
    }
    dc = own.peep(0, dz[0], own.peep(1, dz[1], d_new * f));
#pragma unroll
    for (int gate = 0; gate < 4; gate++) sums[gate] += dz[gate];
    if (PEEPHOLES)
      sums[4] = fma(dz[0], old_c, sums[4]), sums[5] = fma(dz[1], old_c, sums[5]), sums[6] = fma(dz[3], c, sums[6]);
    c = old_c;
  }

  DEVICE void store_dz(Score* to) const {
#pragma unroll
    for (int gate = 0; gate < 4; gate++)
      if (exists) to[gate * UNITS] = narrow(dz[gate]);
  }

  DEVICE Real* own_sums(const Job& job) const {
    return job.sums + ((i64)sequence * DIRECTIONS + direction) * SUMS * UNITS + unit;
  }

  DEVICE void store_state(const Job& job, Real dh) const {
    if (!exists || job.d_initial_hidden == nullptr) return;
    job.d_initial_hidden[state_index(job)] = narrow(length > 0 ? dh : d_final_h);
    job.d_initial_cell[state_index(job)] = dc;
  }
};
