// A row of a recurrent layer's step, and the inputs of its convolution.
#pragma once

#include "common.h"

struct StateRow {
  int first, count, kept, source, target;
};

constexpr int NO_SLOT = -1, BACK = WIDTH - 1;
// A key head's query, key and values are convolved. The gates of its outputs follow them.
constexpr int CHANNELS = 2 * KEY_DIM + GROUP * VALUE_DIM, PROJECTED = CHANNELS + GROUP * VALUE_DIM;

constexpr int PADDED_KEYS = (KEY_DIM + 4 * LANES - 1) / (4 * LANES) * (4 * LANES);
// A thread block of delta_net.cu takes COLUMNS of a value head's, which has COLUMN_TILES of those.
constexpr int COLUMN_TILES = (VALUE_DIM + COLUMNS - 1) / COLUMNS;

// What convolve.cu leaves for delta_net.cu, for each token and key head.
struct alignas(16) QueryAndKey {
  float q[PADDED_KEYS], k[PADDED_KEYS];
};
struct alignas(16) Values {
  float v[COLUMNS], decay, beta;
};
struct DeltaInputs {
  QueryAndKey shared;
  Values values[GROUP][COLUMN_TILES];
};
static_assert(sizeof(DeltaInputs) == INPUT_SIZE * sizeof(float));

INLINE i64 conv_state_index(int slot, int key_head, int place, int channel) {
  return ((i64(slot) * KEY_HEADS + key_head) * BACK + place) * CHANNELS + channel;
}

// `offset` counts from the row's first token. A negative one reaches into its state.
INLINE float input_at(const float* projected, const float* conv_state, StateRow row, int key_head, int offset,
                      int channel) {
  // An address is chosen, and not a branch, so that a thread's loads are all under way at once.
  const bool is_zero = offset < 0 && row.source == NO_SLOT;
  const float* own =
      projected + (i64(row.first + max(offset, 0)) * KEY_HEADS + key_head) * PROJECTED + channel;
  const float* earlier = conv_state + conv_state_index(row.source, key_head, BACK + offset, channel);
  const float input = *(offset >= 0 || is_zero ? own : earlier);
  return is_zero ? 0 : input;
}
