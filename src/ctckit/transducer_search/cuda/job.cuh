// What the kernels of a transducer's greedy search are given.
// Constants: those of network.cuh.
#pragma once
#include "transducer_search/cuda/network.cuh"

struct Progress;

struct Job {
  const Score* encoded;
  i64 sequence_stride, frame_stride, frames, sequences;
  Integers lengths, durations;
  i64 blank, start, max_symbols, keeps_blanks;

  const Score *embedding, *projection, *projection_bias, *joint, *joint_bias;
  const LayerWeights* layers;

  // A `State` of network.py, as an earlier search left it or null, and as this one leaves it.
  const Progress* given_progress;
  const int* given_recent;
  const Real* given_cells;
  Progress* progress;
  int* recent;
  Real* cells;

  i64 capacity;  // of a sequence's row in the next four
  i64 *ids, *starts, *ends;
  Real* confidences;
  i64* counts;
  double* scores;

  i64 first_sequence, wave_sequences;  // those that one launch of pipeline.cu takes
  int* ranked;                         // their numbers, longest first
  uint4 *mailboxes, *streams;
  i64 mailbox_vectors;
  Real* vectors;  // for alone.cu
};

// Where a layer's h starts in `cells`. Its c follows.
DEVICE i64 cells_offset(int sequence, int layer) { return ((i64)sequence * LAYERS + layer) * 2 * UNITS; }

DEVICE const Score* frame_of(const Job& job, int sequence, int frame) {
  return job.encoded + sequence * job.sequence_stride + frame * job.frame_stride;
}
