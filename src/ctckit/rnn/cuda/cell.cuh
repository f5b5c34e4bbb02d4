// One cell of any kind, forwards and backwards, and where its values live. Every tier of kernels uses it.
// Step s of a sequence is its frame s, or length - 1 - s when running backwards.
//
// CELL_FILE has the arithmetic, in a struct Unit that holds one unit's biases and peepholes:
//   advance   takes W_ih x and W_hh h for each gate, moves c on, leaves SAVED_GATES values, and returns h.
//   retreat   takes those values back, writes SUMMED_ROWS gradients, and returns the old c's. They are those of
//             W_ih x, then of W_hh h if TWO_DZ, and then of the peepholes.
// Unless TWO_STATES, c starts as h does, and its gradient ends as a part of h's.
//
// A *fresh* step follows a reset. Its W_hh h is worked out like any other and then replaced by zeros, so that the
// exchange need not know of resets. Backwards, the same is done to the gradients that it would pass on.
#pragma once
#include CELL_FILE
#include "rnn/cuda/job.cuh"

constexpr int CHANGING_ROWS = PEEPHOLES ? SUMMED_ROWS : DZ_ROWS;

// 0 for a sequence that does not exist, -1 for a length out of range.
DEVICE int length_of(const Job& job, int sequence) {
  if (sequence >= job.sequences) return 0;
  i64 given = job.lengths.get(sequence, job.steps);
  return (u64)given <= job.steps ? given : -1;
}

DEVICE Unit unit_of(const Job& job, int direction, int unit) {
  return Unit(direction ? job.second_input_bias : job.input_bias, direction ? job.second_hidden_bias : job.hidden_bias,
              direction ? job.second_peepholes : job.peepholes, unit);
}

// Four neighbouring units own four elements in each block of a row. Where the size allows, each unit saves its own
// four values in one of those places, as a single vector.
constexpr bool SAVES_VECTORS = UNITS % SAVED_GATES == 0;
struct alignas(SAVED_GATES * sizeof(Score)) SavedGates {
  Score gate[SAVED_GATES];
};

// One unit's part of the arrays that have a row for each frame, sequence and direction.
struct Columns {
  Score *gates, *saved, *output, *dz, *hidden_dz;
  const Score* d_output;
  Real* cells;
  const unsigned char* resets;

  DEVICE Columns(const Job& job, int unit)
      : gates(job.gates + unit),
        saved(SAVES_VECTORS ? job.gates + unit % SAVED_GATES * UNITS + unit / SAVED_GATES * SAVED_GATES : gates),
        output(job.output + unit),
        dz(job.dz + unit),
        hidden_dz(job.hidden_dz + unit),
        d_output(job.d_output + unit),
        cells(job.cells + unit),
        resets(job.resets) {}
};

template <int BLOCKS_A_ROW = 1, class T>
DEVICE T* in_row(T* column, int row) {
  return strided(column, row, BLOCKS_A_ROW * UNITS * sizeof(T));
}

// A reset's byte, not yet compared with 0. Comparing it would make the thread wait for the load.
using Flag = unsigned;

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
  DEVICE unsigned reset_index(int step) const { return (unsigned)row(step) / DIRECTIONS; }
  // Running backwards, a step is entered from the frame after it, where the next sequence begins.
  DEVICE Flag follows_reset(const unsigned char* resets, int step) const {
    bool backwards = row_stride < 0;
    if (!(RESETS && active(step)) || (backwards && step == 0)) return 0;
    const unsigned char* shifted = backwards ? resets - row_stride / DIRECTIONS : resets;  // by a frame
    return shifted[reset_index(step)];
  }
  DEVICE void prefetch_reset(const unsigned char* resets, int step) const {
    if (RESETS && active(step)) prefetch_to_l2(resets + reset_index(step));
  }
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
  Real h, c, old_c, activated[SAVED_GATES];
  Score projected[GATES];  // left as it was loaded, so that nothing waits for it before it is needed
  Flag is_fresh;

  DEVICE void load_state(const Job& job) {
    is_fresh = follows_reset(job.resets, 0);
    h = is_fresh ? 0 : state(job, job.initial_hidden);
    c = TWO_STATES ? state(job, job.initial_cell) : h;
  }

  DEVICE void load(const Columns& columns, int step) {
    const Score* gates = in_row<SAVED_GATES>(columns.gates, row(step));
#pragma unroll
    for (int gate = 0; gate < GATES; gate++)
      if (active(step)) projected[gate] = gates[gate * UNITS];
    is_fresh = follows_reset(columns.resets, step);
  }

  DEVICE void advance(int step, const Unit& own, const Real* input, const Real* recurrent) {
    Real from_h[GATES];
#pragma unroll
    for (int gate = 0; gate < GATES; gate++) from_h[gate] = RESETS && is_fresh ? 0 : recurrent[gate];
    Real new_c = old_c = RESETS && is_fresh ? 0 : c, new_h = own.advance(input, from_h, new_c, activated);
    if (active(step)) c = new_c, h = new_h;
  }

  DEVICE void advance(int step, const Unit& own, const Real* recurrent) {
    Real input[GATES];
#pragma unroll
    for (int gate = 0; gate < GATES; gate++) input[gate] = widen(projected[gate]);
    advance(step, own, input, recurrent);
  }

  // The warp must have met since its lanes loaded this step, because they overwrite one another's projections.
  DEVICE void store(const Columns& columns, int step, bool for_backward) const {
    Score *output = in_row(columns.output, row(step)), *saved = in_row<SAVED_GATES>(columns.saved, row(step));
    Real* cell = in_row(columns.cells, row(step));
    if (active(step)) *output = narrow(h);
    if (!(active(step) && for_backward)) return;
    *cell = old_c;
    SavedGates all = {narrow(activated[0]), narrow(activated[1]), narrow(activated[2]), narrow(activated[3])};
    if (SAVES_VECTORS) *(SavedGates*)saved = all;
#pragma unroll
    for (int gate = 0; !SAVES_VECTORS && gate < SAVED_GATES; gate++) saved[gate * UNITS] = all.gate[gate];
  }

  DEVICE void pad(const Job& job, const Columns& columns, int frame) const {
    *in_row(columns.output, row_of_frame(job, frame)) = narrow(bad_length ? not_a_number() : 0);
  }

  DEVICE void store_state(const Job& job) const {
    if (!exists) return;
    job.final_hidden[state_index(job)] = narrow(bad_length ? not_a_number() : h);
    if (TWO_STATES) job.final_cell[state_index(job)] = narrow(bad_length ? not_a_number() : c);
  }
};

struct BackwardCell : Place {
  Real dh, dc, old_c, dz[SUMMED_ROWS];                            // dh leaves out the output's own gradient
  Either<sizeof(Score) == 2, uint2, SavedGates>::Type activated;  // halves stay packed until they are needed
  Score d_output;
  Flag is_fresh;   // of the step that is loaded
  bool was_fresh;  // of the step that dz is of

  DEVICE void load(const Columns& columns, int step, bool has_output = true) {
    const Score *saved = in_row<SAVED_GATES>(columns.saved, row(step)), *upstream = in_row(columns.d_output, row(step));
    const Real* cell = in_row(columns.cells, row(step));
    is_fresh = follows_reset(columns.resets, step);
    if (!active(step)) return;
    using Packed = decltype(activated);
    if (SAVES_VECTORS) activated = *(const Packed*)saved;
    else activated = bit_cast<Packed>(SavedGates{saved[0], saved[UNITS], saved[2 * UNITS], saved[3 * UNITS]});
    if (has_output) d_output = *upstream;
    old_c = *cell;
  }

  // Computes dz, which is 0 outside the sequence, and takes dc back a step.
  DEVICE void retreat(int step, const Unit& own, Real (&sums)[SUMMED_ROWS]) {
    SavedGates all = bit_cast<SavedGates>(activated);
    Real saved[] = {widen(all.gate[0]), widen(all.gate[1]), widen(all.gate[2]), widen(all.gate[3])};
    Real d_old = own.retreat(saved, old_c, dh + widen(d_output), dc, dz);
    was_fresh = RESETS && is_fresh;
    if (active(step)) dc = was_fresh ? 0 : d_old;
#pragma unroll
    for (int part = 0; part < CHANGING_ROWS; part++) dz[part] = active(step) ? dz[part] : 0, sums[part] += dz[part];
  }

  DEVICE Real hidden_dz(int gate) const { return dz[DZ_ROWS - GATES + gate]; }

  DEVICE void store_dz(const Columns& columns, int at, bool wanted) const {
    Score *to = in_row<GATES>(columns.dz, at), *hidden = in_row<GATES>(columns.hidden_dz, at);
#pragma unroll
    for (int gate = 0; gate < GATES; gate++) {
      if (wanted) to[gate * UNITS] = narrow(dz[gate]);
      if (wanted && TWO_DZ) hidden[gate * UNITS] = narrow(hidden_dz(gate));
    }
  }

  DEVICE void store_step_dz(const Job& job) const {
#pragma unroll
    for (int gate = 0; gate < GATES; gate++)
      job.step_dz[state_index(job, GATES) + gate * UNITS] = narrow(RESETS && was_fresh ? 0 : hidden_dz(gate));
  }

  // For when dz is 0.
  DEVICE void pad(const Job& job, const Columns& columns, int frame) const {
    store_dz(columns, row_of_frame(job, frame), true);
  }

  DEVICE Real* own_sums(const Job& job) const {
    return job.sums + ((i64)sequence * DIRECTIONS + direction) * SUMMED_ROWS * UNITS + unit;
  }

  DEVICE void store_state(const Job& job) const {
    if (!exists) return;
    if (job.d_initial_hidden != nullptr) job.d_initial_hidden[state_index(job)] = narrow(TWO_STATES ? dh : dh + dc);
    if (job.d_initial_cell != nullptr) job.d_initial_cell[state_index(job)] = dc;
  }
};
