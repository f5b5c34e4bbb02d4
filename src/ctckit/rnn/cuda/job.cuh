// What every kernel of a recurrent layer is given.
// Constants: those of rnn/cells/common.cuh, DIRECTIONS, RESETS, and the rest of a `Cell` of layer.py: TWO_STATES and TWO_DZ.
#pragma once
#include "rnn/cells/common.cuh"

constexpr int DZ_ROWS = (1 + TWO_DZ) * GATES, SUMMED_ROWS = DZ_ROWS + PEEPHOLE_ROWS;

struct Job {
  i64 steps, sequences, reverse;
  Integers lengths;
  const unsigned char* resets;  // (T, B) booleans, if RESETS
  const Score *hidden_weights, *input_bias, *hidden_bias, *peepholes;
  const Score *second_hidden_weights, *second_input_bias, *second_hidden_bias, *second_peepholes;
  const Score* initial_hidden;  // states are (D, B, H)
  const Real* initial_cell;
  Score* gates;   // (T, B, D, SAVED_GATES, H): the input's projection, replaced by the saved values if `cells` is set
  Real* cells;    // (T, B, D, H): the c that each step started from; null for inference
  Score* output;  // (T, B, D, H)
  Score* final_hidden;
  Score* final_cell;

  const Score *d_output, *d_final_hidden, *d_final_cell;
  Score *dz, *hidden_dz;  // (T, B, D, GATES, H): the gradients of W_ih x and of W_hh h; one array unless TWO_DZ
  Score* step_dz;         // (D, B, GATES, H): the latest step's hidden_dz, so in the end each sequence's first
  Real* sums;             // (B, D, SUMMED_ROWS, H): for the biases, then the peepholes
  Score* d_initial_hidden;
  Real* d_initial_cell;
  Score *d_vectors, *carried_output, *carried_initial;  // for totals.cu
  const Score* source;
  Score* copy;
  i64 rows, columns, source_stride, copy_stride, copy_columns;

  i64 first_group;  // for persistent.cu, large.cu and wide.cu
  uint4 *mailboxes, *streams;
  const Score *projection_weights, *second_projection_weights;  // for large.cu and wide.cu, as is the next
  Score* unprojected;
  Score *state_operands, *wide_operands;  // for wide.cu, as is the next
  unsigned* counters;
  i64 step, turn;           // for stepwise.cu
  Real *product, *carried;  // the recurrent product, and c or its gradient
  i64 projection;           // the size of a projected h, or 0
  Score *projected, *projected_steps;  // h or its gradient: the latest (D, B, P), and all (T, B, D, P)
  const Score *given_projected, *d_projected_output;  // the initial h or the final one's gradient; the output's

  i64 inputs;  // for one_step.cu
  const Score *x, *input_weights, *second_input_weights;
};
