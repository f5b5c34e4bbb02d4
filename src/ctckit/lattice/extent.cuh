// What the loss and alignment trust of one sequence's lengths, which nothing on the host has checked.
#pragma once
#include "runtime/cuda/common.cuh"

// Lengths out of range make it empty and not valid. `start` is where its labels begin.
struct Extent {
  int frames, length;
  i64 start;
  bool valid;

  template <class Job>
  DEVICE Extent(const Job& job, int index) {
    i64 given_frames = job.input_lengths.get(index, job.frames), given_length = job.target_lengths[index];
    start = job.label_starts.get(index, index * job.label_stride);
    valid = (u64)given_frames <= job.frames && (u64)given_length <= job.width && (u64)start <= job.label_count &&
            start + given_length <= job.label_count;
    frames = valid ? given_frames : 0;
    length = valid ? given_length : 0;
  }
};
