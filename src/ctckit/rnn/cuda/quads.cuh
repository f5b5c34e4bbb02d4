// A *quad* is four neighbouring values of one sequence, which one thread loads and stores as vectors. That takes far
// fewer instructions than cell.cuh's single cells, so the kernels for large layers work in quads.
//
// Requires:  UNITS and PROJECTION are multiples of four.
// Constants: those of cell.cuh, PROJECTION (its size, or 0) and BACKWARD (which kernel).
#pragma once
#include "rnn/cuda/cell.cuh"

constexpr int HIDDEN = PROJECTION ? PROJECTION : UNITS;
constexpr int PREFETCH_STEPS = 3;  // how far ahead a row is asked into the L2 cache
static_assert(SAVES_VECTORS && PROJECTION % 4 == 0);

template <class T>
struct alignas(4 * sizeof(T)) Four {
  T at[4];
};

// Four values as they were loaded, so that nothing waits for them before they are needed.
using Packed = Either<sizeof(Score) == 2, uint2, uint4>::Type;

DEVICE Four<Score> narrowed(const Real (&values)[4]) {
  if constexpr (same_type<Score, float16>)
    return bit_cast<Four<Score>>(uint2{two_float16(values[0], values[1]), two_float16(values[2], values[3])});
  else if constexpr (same_type<Score, bfloat16>)
    return bit_cast<Four<Score>>(uint2{two_bfloat16(values[0], values[1]), two_bfloat16(values[2], values[3])});
  else return {narrow(values[0]), narrow(values[1]), narrow(values[2]), narrow(values[3])};
}

DEVICE void put_four(Score* to, Four<Score> values) { *(Packed*)to = bit_cast<Packed>(values); }

struct alignas(16) FourUnits {
  Unit at[4];

  DEVICE FourUnits(const Job& job, int direction, int first)
      : at{unit_of(job, direction, first), unit_of(job, direction, first + 1), unit_of(job, direction, first + 2),
           unit_of(job, direction, first + 3)} {}
};

// Where a quad lies in arrays whose rows are WIDTH wide, or several blocks of that width. `unit` is its first column.
template <int WIDTH>
struct Quad : Place {
  DEVICE void locate(const Job& job, int its_sequence, int its_direction, int first, bool wanted = true) {
    Place::locate(job, its_sequence, its_direction, 0, wanted && first < WIDTH);
    unit = first;
  }

  // In a (T, B, D, ...) array.
  template <int BLOCKS_A_ROW = 1, class T>
  DEVICE T* of_step(T* rows, int step) const {
    return strided(rows + unit, row(step), BLOCKS_A_ROW * WIDTH * sizeof(T));
  }

  // In a (D, B, ...) array.
  template <int BLOCKS_A_ROW = 1, class T>
  DEVICE T* of_state(const Job& job, T* states) const {
    return states + (direction * job.sequences + sequence) * BLOCKS_A_ROW * WIDTH + unit;
  }

  template <class T>
  DEVICE void load_state(const Job& job, const T* states, Real (&values)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; i++) values[i] = exists && states != nullptr ? widen(of_state(job, states)[i]) : 0;
  }

  // A length out of range gives NaN, unless it is a gradient.
  template <class T>
  DEVICE void store_state(const Job& job, T* states, const Real (&values)[4]) const {
    if (!exists || states == nullptr) return;
#pragma unroll
    for (int i = 0; i < 4; i++)
      of_state(job, states)[i] = narrow<T>(bad_length && !BACKWARD ? not_a_number() : values[i]);
  }

  DEVICE void pad(const Job& job, Score* rows, int blocks = 1) const {
    if (!exists || rows == nullptr) return;
    Real value = bad_length && !BACKWARD ? not_a_number() : 0;
    for (int frame = length; frame < job.steps; frame++)
      for (int block = 0; block < blocks; block++)
        put_four(rows + ((i64)row_of_frame(job, frame) * blocks + block) * WIDTH + unit,
                 narrowed({value, value, value, value}));
  }

  // Four neighbouring quads lie close together in each of a row's four blocks, so each asks for one block.
  DEVICE void prefetch_gates(const Job& job, int step) const {
    if (active(step)) prefetch_to_l2(of_step<SAVED_GATES>(job.gates, step) + unit / 4 % SAVED_GATES * UNITS);
    prefetch_reset(job.resets, step);
  }
};

// What a step of four cells leaves behind.
struct Advanced {
  Real m[4];  // the cells' output, which is h unless there is a projection; 0 outside the sequence
  Four<Real> old_c;
  Four<Score> saved[4];  // of each unit
};

struct ForwardCells : Quad<UNITS> {
  Real c[4];
  Packed projected[GATES] = {};
  Flag is_fresh;

  DEVICE void begin(const Job& job) {
    if (TWO_STATES) load_state(job, job.initial_cell, c);
    else load_state(job, job.initial_hidden, c);
    load(job, 0);
  }

  DEVICE void load(const Job& job, int step) {
    is_fresh = follows_reset(job.resets, step);
    const Score* gates = of_step<SAVED_GATES>(job.gates, step);
#pragma unroll
    for (int gate = 0; gate < GATES; gate++)
      if (active(step)) projected[gate] = *(const Packed*)(gates + gate * UNITS);
  }

  DEVICE Advanced advance(int step, const FourUnits& units, const Real (&from_h)[GATES][4]) {
    Advanced result;
    bool is_reset = RESETS && is_fresh;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      Real input[GATES], recurrent[GATES], activated[SAVED_GATES];
#pragma unroll
      for (int gate = 0; gate < GATES; gate++) {
        input[gate] = widen(bit_cast<Four<Score>>(projected[gate]).at[i]);
        recurrent[gate] = is_reset ? 0 : from_h[gate][i];
      }
      Real new_c = result.old_c.at[i] = is_reset ? 0 : c[i];
      Real m = units.at[i].advance(input, recurrent, new_c, activated);
      result.saved[i] = narrowed(activated);
      result.m[i] = active(step) ? m : 0;
      c[i] = active(step) ? new_c : c[i];
    }
    return result;
  }

  // Keeps what the backward pass needs, if there will be one.
  DEVICE void save(const Job& job, int step, const Advanced& result) const {
    if (job.cells == nullptr || !active(step)) return;
    *(Four<Real>*)of_step(job.cells, step) = result.old_c;
#pragma unroll
    for (int i = 0; i < 4; i++) put_four(of_step<SAVED_GATES>(job.gates, step) + i * UNITS, result.saved[i]);
    if (PROJECTION) put_four(of_step(job.unprojected, step), narrowed(result.m));
  }

  DEVICE void finish(const Job& job) const {
    if (PROJECTION && job.cells != nullptr) pad(job, job.unprojected);
    if (TWO_STATES) store_state(job, job.final_cell, c);
  }
};

// Four columns of h. Without a projection, they are those of the same thread's cells.
struct ForwardHidden : Quad<HIDDEN> {
  Real h[4];

  DEVICE void begin(const Job& job) { load_state(job, job.initial_hidden, h); }

  DEVICE void advance(int step, const Real (&new_h)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++) h[i] = active(step) ? new_h[i] : h[i];
  }

  DEVICE void store(const Job& job, int step) const {
    if (active(step)) put_four(of_step(job.output, step), narrowed(h));
  }

  DEVICE void finish(const Job& job) const {
    pad(job, job.output);
    store_state(job, job.final_hidden, h);
  }
};

// A step's gradients for four cells, which are 0 outside the sequence.
struct Retreated {
  Four<Score> dz[DZ_ROWS];
  bool was_fresh;

  DEVICE Four<Score> hidden_dz(int gate) const { return dz[DZ_ROWS - GATES + gate]; }
};

// Of the biases and peepholes of four units, over all of a thread's steps and sequences.
using UnitSums = Real[4][SUMMED_ROWS];

struct BackwardCells : Quad<UNITS> {
  Real dc[4];
  Packed saved[4] = {};
  Four<Real> old_c = {};
  Flag is_fresh;

  DEVICE void begin(const Job& job, int steps) {
    load_state(job, job.d_final_cell, dc);
    load(job, steps - 1);
    for (int gate = 0; exists && steps == 0 && gate < GATES; gate++)
      put_four(of_state<GATES>(job, job.step_dz) + gate * UNITS, {});
  }

  DEVICE void load(const Job& job, int step) {
    is_fresh = follows_reset(job.resets, step);
    const Score* gates = of_step<SAVED_GATES>(job.gates, step);
    const Real* cell = of_step(job.cells, step);
    if (active(step)) old_c = *(const Four<Real>*)cell;
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (active(step)) saved[i] = *(const Packed*)(gates + i * UNITS);
  }

  DEVICE void prefetch(const Job& job, int step) const {
    prefetch_gates(job, step);
    if (active(step)) prefetch_to_l2(of_step(job.cells, step));
  }

  DEVICE Retreated retreat(int step, const FourUnits& units, const Real (&dm)[4], UnitSums& sums) {
    Retreated result;
    result.was_fresh = RESETS && is_fresh;
    Real dz[DZ_ROWS][4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      Four<Score> gates = bit_cast<Four<Score>>(saved[i]);
      Real activated[] = {widen(gates.at[0]), widen(gates.at[1]), widen(gates.at[2]), widen(gates.at[3])};
      Real own_dz[SUMMED_ROWS];
      Real d_old = units.at[i].retreat(activated, old_c.at[i], dm[i], dc[i], own_dz);
      if (active(step)) dc[i] = result.was_fresh ? 0 : d_old;
#pragma unroll
      for (int part = 0; part < CHANGING_ROWS; part++) {
        Real gradient = active(step) ? own_dz[part] : 0;
        sums[i][part] += gradient;
        if (part < DZ_ROWS) dz[part][i] = gradient;
      }
    }
#pragma unroll
    for (int part = 0; part < DZ_ROWS; part++) result.dz[part] = narrowed(dz[part]);
    return result;
  }

  DEVICE void store(const Job& job, int step, const Retreated& result) const {
    Score *dz = of_step<GATES>(job.dz, step), *hidden_dz = of_step<GATES>(job.hidden_dz, step);
#pragma unroll
    for (int gate = 0; gate < GATES; gate++) {
      if (active(step)) put_four(dz + gate * UNITS, result.dz[gate]);
      if (TWO_DZ && active(step)) put_four(hidden_dz + gate * UNITS, result.hidden_dz(gate));
    }
    if (step != 0 || !exists) return;
#pragma unroll
    for (int gate = 0; gate < GATES; gate++)
      put_four(of_state<GATES>(job, job.step_dz) + gate * UNITS,
               result.was_fresh ? Four<Score>{} : result.hidden_dz(gate));
  }

  // One of a thread's sequences `takes_sums`, and the others get zeros. They are added over the batch anyway.
  DEVICE void finish(const Job& job, const UnitSums& sums, bool takes_sums) const {
    pad(job, job.dz, GATES);
    if (TWO_DZ) pad(job, job.hidden_dz, GATES);
    store_state(job, job.d_initial_cell, dc);
    if (!exists) return;
    Real* own_sums = job.sums + ((i64)sequence * DIRECTIONS + direction) * SUMMED_ROWS * UNITS + unit;
#pragma unroll
    for (int part = 0; part < SUMMED_ROWS; part++)
#pragma unroll
      for (int i = 0; i < 4; i++) own_sums[part * UNITS + i] = takes_sums ? sums[i][part] : 0;
  }
};

struct BackwardHidden : Quad<HIDDEN> {
  Real dh[4];              // leaves out the output's own gradient
  Score d_output[4] = {};  // the caller's, which need not be aligned
  Flag is_fresh;           // of the step that is loaded
  bool was_fresh;          // of the step that `gradient` was last called for

  DEVICE void begin(const Job& job, int steps) {
    load_state(job, job.d_final_hidden, dh);
    load(job, steps - 1);
  }

  DEVICE void load(const Job& job, int step) {
    is_fresh = follows_reset(job.resets, step);
    const Score* upstream = of_step(job.d_output, step);
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (active(step)) d_output[i] = upstream[i];
  }

  DEVICE void prefetch(const Job& job, int step) const {
    if (active(step)) prefetch_to_l2(of_step(job.d_output, step));
  }

  // The whole gradient of this step's h, or 0 outside the sequence.
  DEVICE void gradient(int step, Real (&total)[4]) {
    was_fresh = RESETS && is_fresh;
#pragma unroll
    for (int i = 0; i < 4; i++) total[i] = active(step) ? dh[i] + widen(d_output[i]) : 0;
  }

  // The projection's gradient is later made from these.
  DEVICE void store(const Job& job, int step, const Real (&total)[4]) const {
    if (job.projected_steps != nullptr && active(step)) put_four(of_step(job.projected_steps, step), narrowed(total));
  }

  // Takes W_hh^T dz of this step, which is the gradient of the h before it.
  DEVICE void retreat(int step, const Real (&earlier_dh)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (active(step)) dh[i] = RESETS && was_fresh ? 0 : earlier_dh[i];
  }

  DEVICE void finish(const Job& job, const BackwardCells& cells) {
    if (PROJECTION) pad(job, job.projected_steps);
#pragma unroll
    for (int i = 0; !TWO_STATES && i < 4; i++) dh[i] += cells.dc[i];
    store_state(job, job.d_initial_hidden, dh);
  }
};
