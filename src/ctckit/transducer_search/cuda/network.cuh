// How a transducer's weights lie, for the kernels of both searches.
// Constants: those of the cell, LAYERS, EMBEDDING_SIZE, CONTEXT, GROUPS, JOINT_SIZE, CLASSES and DURATIONS (how many).
#pragma once
#include CELL_FILE

constexpr bool IS_RECURRENT = GATES > 1;                // or else the predictor is a convolution
constexpr int FIRST_INPUTS = CONTEXT * EMBEDDING_SIZE;  // the recent labels' embeddings, end to end

struct LayerWeights {
  const Score *input, *hidden, *input_bias, *hidden_bias, *peepholes;
};

DEVICE Real bias_at(const Score* biases, int row) { return biases == nullptr ? 0 : widen(biases[row]); }

// A layer's input weights are rows of this length.
DEVICE int input_row_length(int layer) { return layer == 0 ? FIRST_INPUTS / GROUPS : UNITS; }

// Where the weight for input k is in such a row; negative if there is none, as outside a convolution's group.
DEVICE int input_column(int layer, int row, int k) {
  if (k >= (layer == 0 ? FIRST_INPUTS : UNITS)) return -1;
  if (IS_RECURRENT) return k;
  constexpr int GROUP_CHANNELS = EMBEDDING_SIZE / GROUPS;
  int channel = k % EMBEDDING_SIZE - row / (UNITS / GROUPS) * GROUP_CHANNELS;
  return channel >= 0 && channel < GROUP_CHANNELS ? channel * CONTEXT + k / EMBEDDING_SIZE : -1;
}
