// What the losses and alignment trust of one sequence's lengths and labels, which nothing on the host has checked.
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

  // One that is out of range reads as the blank.
  template <class Job>
  DEVICE int label(const Job& job, int position) const {
    int given = job.labels.low_word(start + position);
    return (unsigned)given < (unsigned)job.classes ? given : job.blank;
  }

  template <class Job>
  DEVICE bool is_bad_label(const Job& job, int position) const {
    i64 given = job.labels[start + position];
    return (u64)given >= job.classes || given == job.blank;
  }
};
