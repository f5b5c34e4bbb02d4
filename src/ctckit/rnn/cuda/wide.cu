// On Hopper, the whole recurrence of a large layer in one launch, with or without a projection. Floats are
// multiplied as TF32. wide_product.cuh has the products, and says why the barriers suffice. A step is:
//
//   forwards    z = W_hh h (whole), the cells, and with a projection h = W_hr m (split)
//   backwards   with a projection dm = W_hr^T dh (whole), the cells, and dh = W_hh^T dz (split)
//
// Owners:    a group of BLOCKS blocks takes one direction of TILES tiles of 64 sequences. A block owns 16 units, and a
//            thread four of them in two sequences, whose gates are its own sums. A thread also *carries* four columns
//            of h or dh for those sequences: its own units, or with a projection the columns that it adds up.
// Bound by:  the latency of the exchanges, and for two tiles by what the L2 cache delivers.
// Requires:  UNITS and PROJECTION are multiples of four.
// Constants: those of cell.cuh and wide_product.cuh, PROJECTION (its size, or 0) and BACKWARD (which kernel).
#define TENSOR_CORE_GRADE true
#include "rnn/cuda/cell.cuh"
#include "rnn/cuda/wide_product.cuh"

constexpr int PADDED_UNITS = 16 * BLOCKS, HIDDEN = PROJECTION ? PROJECTION : UNITS;
constexpr int STATE_WIDTH = PROJECTION ? SIDE * SPLIT_GROUPS : PADDED_UNITS;
constexpr int WIDE_WIDTH = (BACKWARD ? GATES : 1) * PADDED_UNITS;
constexpr int CARRIERS = PROJECTION ? ADDERS * SPLIT_GROUPS : BLOCKS;
static_assert(SAVES_VECTORS && PROJECTION % 4 == 0 && BLOCKS % ADDERS == 0 && (PROJECTION || SPLITS == ADDERS));

DEVICE int group_of_block(const Job& job) { return job.first_group + blockIdx.x / BLOCKS; }
DEVICE int direction_of_block(const Job& job) { return group_of_block(job) % DIRECTIONS; }
DEVICE int first_sequence_of(const Job& job, int place) {
  return (group_of_block(job) / DIRECTIONS * TILES + place) * SIDE;
}

// By a whole warp.
DEVICE int steps_of(const Job& job, int place) {
  int sequence = first_sequence_of(job, place) + threadIdx.x % 32;
  return uniform((int)max_over_lanes<32>(max(max(length_of(job, sequence), length_of(job, sequence + 32)), 0)));
}

// A thread's share of the layer.
struct Share {
  Place places[2];   // of its sequences, which exist whatever the unit
  int unit, column;  // the first of its cells, and of what it carries
  bool has_units, carries, has_columns;

  DEVICE Share(const Job& job, const Warpgroup& group) {
#pragma unroll
    for (int which = 0; which < 2; which++)
      places[which].locate(job, first_sequence_of(job, group.place) + group.sequence(which), direction_of_block(job),
                           0);
    unit = 16 * group.rank + group.first_column();
    column = PROJECTION ? SIDE * group.split_group + 16 * group.split + group.first_column() : unit;
    carries = !PROJECTION || group.adds();
    has_units = unit < UNITS, has_columns = carries && column < HIDDEN;
  }

  DEVICE bool has_cells(int which, int step) const { return has_units && places[which].active(step); }
  DEVICE bool has_values(int which, int step) const { return has_columns && places[which].active(step); }

  // In a (D, B, width) array.
  template <class T>
  DEVICE T* state_row(const Job& job, T* states, int width, int which) const {
    return states + (places[which].direction * job.sequences + places[which].sequence) * width;
  }

  template <class T>
  DEVICE void load_state(const Job& job, const T* states, int width, int first, Real (&values)[2][4]) const {
#pragma unroll
    for (int i = 0; i < 8; i++) {
      bool is_there = states != nullptr && places[i / 4].exists && first < width;
      values[i / 4][i % 4] = is_there ? widen(state_row(job, states, width, i / 4)[first + i % 4]) : 0;
    }
  }

  // A length out of range gives NaN, unless it is a gradient.
  template <class T>
  DEVICE void store_state(const Job& job, T* states, int width, int first, const Real (&values)[2][4]) const {
#pragma unroll
    for (int i = 0; i < 8; i++) {
      Real value = places[i / 4].bad_length && !BACKWARD ? not_a_number() : values[i / 4][i % 4];
      if (states != nullptr && places[i / 4].exists && first < width)
        state_row(job, states, width, i / 4)[first + i % 4] = narrow<T>(value);
    }
  }

  // In a (T, B, D, width) array, whose rows may have several blocks of that width.
  DEVICE void pad(const Job& job, Score* rows, int width, int first, int blocks = 1) const {
#pragma unroll
    for (const Place& place : places) {
      Real value = place.bad_length && !BACKWARD ? not_a_number() : 0;
      for (int frame = place.length; rows != nullptr && place.exists && first < width && frame < job.steps; frame++)
        for (int block = 0; block < blocks; block++)
          put_four(rows + ((i64)place.row_of_frame(job, frame) * blocks + block) * width + first,
                   {value, value, value, value});
    }
  }

  DEVICE int first_carried() const { return carries ? column : HIDDEN; }
};

DEVICE Score weight_or_zero(const Score* matrix, bool is_there, int index) {
  return is_there ? matrix[index] : narrow(0);
}

DEVICE void load_all_weights(const Job& job, Shared& shared) {
  int rank = blockIdx.x % BLOCKS, first_k = rank % SPLITS * SPLIT_CHUNKS * DEPTH;
  const Score* hidden = direction_of_block(job) ? job.second_hidden_weights : job.hidden_weights;
  const Score* projection = direction_of_block(job) ? job.second_projection_weights : job.projection_weights;
  load_weights<WHOLE_CHUNKS, WHOLE_ROWS, !BACKWARD>(shared.whole_weights(), [&](int row, int k) {
    int unit = 16 * rank + column_of_row(row), gate = set_of_row(row);
    if (BACKWARD) return weight_or_zero(projection, unit < UNITS && k < HIDDEN, k * UNITS + unit);
    return weight_or_zero(hidden, gate < GATES && unit < UNITS && k < HIDDEN, (gate * UNITS + unit) * HIDDEN + k);
  });
  load_weights<SPLIT_CHUNKS, SIDE, !BACKWARD>(shared.split_weights(), [&](int row, int k) {
    int column = rank / SPLITS * SIDE + 16 * set_of_row(row) + column_of_row(row);
    int gate = (first_k + k) / PADDED_UNITS, unit = (first_k + k) % PADDED_UNITS;
    bool is_there = gate < WIDE_WIDTH / PADDED_UNITS && unit < UNITS && column < HIDDEN;
    if (BACKWARD) return weight_or_zero(hidden, is_there, (gate * UNITS + unit) * HIDDEN + column);
    return weight_or_zero(projection, is_there, column * UNITS + unit);
  });
}

DEVICE void serve(const Job& job, const Values& maps, Shared& shared, int place, int steps) {
  Courier courier(job, shared, place);
#pragma unroll 1
  for (int round = 0; round < steps; round++) {
    if (WHOLE_CHUNKS > 0) courier.serve_whole_product(maps, round, CARRIERS, !PROJECTION || courier.adds());
    if (SPLIT_CHUNKS > 0) courier.serve_split_product(maps, round);
  }
}

#if !BACKWARD

DEVICE void compute(const Job& job, Shared& shared) {
  Warpgroup group(shared);
  Share own(job, group);
  int steps = steps_of(job, group.place), direction = direction_of_block(job);
  Unit units[] = {unit_of(job, direction, own.unit), unit_of(job, direction, own.unit + 1),
                  unit_of(job, direction, own.unit + 2), unit_of(job, direction, own.unit + 3)};
  Real h[2][4], c[2][4];
  own.load_state(job, job.initial_hidden, HIDDEN, own.first_carried(), h);
  if (TWO_STATES) own.load_state(job, job.initial_cell, UNITS, own.unit, c);
  else own.load_state(job, job.initial_hidden, UNITS, own.unit, c);

  Packed projected[2][GATES] = {};
  Flag is_fresh[2];
  auto gates_at = [&](int which, int step) {
    return in_row<SAVED_GATES>(job.gates + own.unit, own.places[which].row(step));
  };
  auto load = [&](int step) {
#pragma unroll
    for (int which = 0; which < 2; which++) {
      is_fresh[which] = own.places[which].follows_reset(job.resets, step);
#pragma unroll
      for (int gate = 0; gate < GATES; gate++)
        if (own.has_cells(which, step)) projected[which][gate] = *(const Packed*)(gates_at(which, step) + gate * UNITS);
    }
  };
  auto send_h = [&](int round) {
    if (!own.carries || round >= steps) return;
#pragma unroll
    for (int which = 0; which < 2; which++)
      put_operands(group.operand_row(job.state_operands, STATE_WIDTH, round, which) + own.column, narrowed(h[which]));
    group.has_written();
  };

  send_h(0);
  load(0);
#pragma unroll 1
  for (int step = 0; step < steps; step++) {
    float sums[SIDE / 2];
    group.whole_product(sums);
    Real m[2][4];
    Four<Real> old_c[2];
    Four<Score> saved[2][4];
#pragma unroll
    for (int cell = 0; cell < 8; cell++) {
      int which = cell / 4, i = cell % 4;
      Real input[GATES], recurrent[GATES], activated[SAVED_GATES];
#pragma unroll
      for (int gate = 0; gate < GATES; gate++) {
        input[gate] = widen(bit_cast<Four<Score>>(projected[which][gate]).at[i]);
        recurrent[gate] = RESETS && is_fresh[which] ? 0 : sums[sum_index(gate, which, i)];
      }
      Real new_c = old_c[which].at[i] = RESETS && is_fresh[which] ? 0 : c[which][i];
      Real new_h = units[i].advance(input, recurrent, new_c, activated);
      saved[which][i] = {narrow(activated[0]), narrow(activated[1]), narrow(activated[2]), narrow(activated[3])};
      bool is_active = own.has_cells(which, step);
      m[which][i] = is_active ? new_h : 0;
      c[which][i] = is_active ? new_c : c[which][i];
      if (!PROJECTION && is_active) h[which][i] = new_h;
    }

    // What other blocks wait for goes first.
    if (PROJECTION) {
#pragma unroll
      for (int which = 0; which < 2; which++)
        put_operands(group.operand_row(job.wide_operands, WIDE_WIDTH, step, which) + own.unit, narrowed(m[which]));
      group.has_written();
    } else {
      send_h(step + 1);
    }
    load(step + 1);
#pragma unroll
    for (int which = 0; which < 2; which++) {
      if (job.cells == nullptr || !own.has_cells(which, step)) continue;
      int row = own.places[which].row(step);
      *(Four<Real>*)in_row(job.cells + own.unit, row) = old_c[which];
#pragma unroll
      for (int i = 0; i < 4; i++) *(Four<Score>*)(gates_at(which, step) + i * UNITS) = saved[which][i];
      if (PROJECTION) put_four(in_row(job.unprojected + own.unit, row), m[which]);
    }
    if (PROJECTION) {
      Real totals[2][4] = {};
      group.split_product(job, step, totals);
#pragma unroll
      for (int i = 0; i < 8; i++)
        if (own.has_values(i / 4, step)) h[i / 4][i % 4] = totals[i / 4][i % 4];
      send_h(step + 1);
    }
#pragma unroll
    for (int which = 0; which < 2; which++)
      if (own.has_values(which, step))
        put_four(job.output + (i64)own.places[which].row(step) * HIDDEN + own.column, h[which]);
  }

  own.pad(job, job.output, HIDDEN, own.first_carried());
  if (PROJECTION && job.cells != nullptr) own.pad(job, job.unprojected, UNITS, own.unit);
  own.store_state(job, job.final_hidden, HIDDEN, own.first_carried(), h);
  if (TWO_STATES) own.store_state(job, job.final_cell, UNITS, own.unit, c);
}

#else

DEVICE void compute(const Job& job, Shared& shared) {
  Warpgroup group(shared);
  Share own(job, group);
  int steps = steps_of(job, group.place), direction = direction_of_block(job);
  Unit units[] = {unit_of(job, direction, own.unit), unit_of(job, direction, own.unit + 1),
                  unit_of(job, direction, own.unit + 2), unit_of(job, direction, own.unit + 3)};
  Real dh[2][4], dc[2][4], sums[4][SUMMED_ROWS] = {};  // dh leaves out the output's own gradient
  own.load_state(job, job.d_final_hidden, HIDDEN, own.first_carried(), dh);
  own.load_state(job, job.d_final_cell, UNITS, own.unit, dc);

  Packed saved[2][4] = {};
  Four<Real> old_c[2] = {};
  Score d_output[2][4] = {};  // the caller's, which may lie anywhere
  Flag is_fresh[2];
  auto load = [&](int step) {
#pragma unroll
    for (int which = 0; which < 2; which++) {
      int row = own.places[which].row(step);
      is_fresh[which] = own.places[which].follows_reset(job.resets, step);
      if (own.has_cells(which, step)) old_c[which] = *(const Four<Real>*)in_row(job.cells + own.unit, row);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const Score* gates = in_row<SAVED_GATES>(job.gates + own.unit, row);
        if (own.has_cells(which, step)) saved[which][i] = *(const Packed*)(gates + i * UNITS);
        if (own.has_values(which, step)) d_output[which][i] = job.d_output[(i64)row * HIDDEN + own.column + i];
      }
    }
  };

  load(steps - 1);
#pragma unroll 1
  for (int round = 0; round < steps; round++) {
    int step = steps - 1 - round;
    Real dm[2][4];
#pragma unroll
    for (int i = 0; i < 8; i++)
      dm[i / 4][i % 4] = own.has_values(i / 4, step) ? dh[i / 4][i % 4] + widen(d_output[i / 4][i % 4]) : 0;
    if (PROJECTION) {
#pragma unroll
      for (int which = 0; own.carries && which < 2; which++)
        put_operands(group.operand_row(job.state_operands, STATE_WIDTH, round, which) + own.column,
                     narrowed(dm[which]));
      if (own.carries) group.has_written();
#pragma unroll
      for (int which = 0; which < 2; which++)
        if (job.projected_steps != nullptr && own.has_values(which, step))
          put_four(job.projected_steps + (i64)own.places[which].row(step) * HIDDEN + own.column, dm[which]);
      float products[WHOLE_ROWS / 2];
      group.whole_product(products);
#pragma unroll
      for (int i = 0; i < 8; i++) dm[i / 4][i % 4] = products[sum_index(0, i / 4, i % 4)];
    }

    Four<Score> dz[2][DZ_ROWS];
    bool was_fresh[] = {RESETS && is_fresh[0], RESETS && is_fresh[1]};
#pragma unroll
    for (int cell = 0; cell < 8; cell++) {
      int which = cell / 4, i = cell % 4;
      Four<Score> gates = bit_cast<Four<Score>>(saved[which][i]);
      Real activated[] = {widen(gates.at[0]), widen(gates.at[1]), widen(gates.at[2]), widen(gates.at[3])};
      Real own_dz[SUMMED_ROWS];
      Real d_old = units[i].retreat(activated, old_c[which].at[i], dm[which][i], dc[which][i], own_dz);
      bool is_active = own.has_cells(which, step);
      if (is_active) dc[which][i] = was_fresh[which] ? 0 : d_old;
#pragma unroll
      for (int part = 0; part < CHANGING_ROWS; part++) {
        sums[i][part] += is_active ? own_dz[part] : 0;
        if (part < DZ_ROWS) dz[which][part].at[i] = narrow(is_active ? own_dz[part] : 0);
      }
    }

    // What other blocks wait for goes first.
    auto hidden_dz = [&](int which, int gate) { return dz[which][DZ_ROWS - GATES + gate]; };
#pragma unroll
    for (int i = 0; i < 2 * GATES; i++) {
      Score* row = group.operand_row(job.wide_operands, WIDE_WIDTH, round, i / GATES);
      put_operands(row + i % GATES * PADDED_UNITS + own.unit, hidden_dz(i / GATES, i % GATES));
    }
    group.has_written();
    load(step - 1);
#pragma unroll
    for (int i = 0; i < 2 * GATES; i++) {
      int which = i / GATES, gate = i % GATES, at = gate * UNITS + own.unit, row = own.places[which].row(step);
      if (own.has_cells(which, step)) *(Four<Score>*)in_row<GATES>(job.dz + at, row) = dz[which][gate];
      if (TWO_DZ && own.has_cells(which, step))
        *(Four<Score>*)in_row<GATES>(job.hidden_dz + at, row) = hidden_dz(which, gate);
    }
#pragma unroll
    for (int i = 0; step == 0 && i < 2 * GATES; i++)
      if (own.has_units && own.places[i / GATES].exists)
        *(Four<Score>*)(own.state_row(job, job.step_dz, GATES * UNITS, i / GATES) + i % GATES * UNITS + own.unit) =
            was_fresh[i / GATES] ? Four<Score>{} : hidden_dz(i / GATES, i % GATES);

    Real totals[2][4] = {};
    group.split_product(job, round, totals);
#pragma unroll
    for (int i = 0; i < 8; i++)
      if (own.has_values(i / 4, step)) dh[i / 4][i % 4] = was_fresh[i / 4] ? 0 : totals[i / 4][i % 4];
  }

  own.pad(job, job.dz, UNITS, own.unit, GATES);
  if (TWO_DZ) own.pad(job, job.hidden_dz, UNITS, own.unit, GATES);
  if (PROJECTION) own.pad(job, job.projected_steps, HIDDEN, own.first_carried());
#pragma unroll
  for (int i = 0; !TWO_STATES && i < 8; i++) dh[i / 4][i % 4] += dc[i / 4][i % 4];
  own.store_state(job, job.d_initial_hidden, HIDDEN, own.first_carried(), dh);
  own.store_state(job, job.d_initial_cell, UNITS, own.unit, dc);
#pragma unroll
  for (int which = 0; which < 2; which++) {
    if (!own.has_units || !own.places[which].exists) continue;
    for (int gate = 0; steps == 0 && gate < GATES; gate++)
      put_four(own.state_row(job, job.step_dz, GATES * UNITS, which) + gate * UNITS + own.unit, {0, 0, 0, 0});
    // The first sequence gets all of the thread's sums; they are added over the batch anyway.
    Real* own_sums = job.sums + ((i64)own.places[which].sequence * DIRECTIONS + direction) * SUMMED_ROWS * UNITS;
#pragma unroll
    for (int i = 0; i < 4 * SUMMED_ROWS; i++)
      own_sums[i / 4 * UNITS + own.unit + i % 4] = which == 0 ? sums[i % 4][i / 4] : 0;
  }
}

#endif

RESIDENT_KERNEL(THREADS) wide_recurrence(const GRID_CONSTANT Job job, const GRID_CONSTANT Values maps) {
  Shared& shared = set_up_shared();
  load_all_weights(job, shared);
  show_to_copy_engine();  // whose way of reading the products share
  __syncthreads();
  int courier = uniform((int)threadIdx.x / 32) - 4 * TILES;
  if (courier < 0) {
    if (TILES > 1) take_registers<232>();
    compute(job, shared);
  } else {
    if (TILES > 1) give_registers<40>();
    if (courier >= TILES) return;
    int steps = steps_of(job, courier);
    if (threadIdx.x % 32 == 0) serve(job, maps, shared, courier, steps);
  }
}
