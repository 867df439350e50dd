// A row of a recurrent layer's step, and the inputs of its convolution.
#pragma once

#include "common.h"

struct StateRow {
  int first, count, kept, source, target;
};

constexpr int NO_SLOT = -1, BACK = WIDTH - 1;
// A key head's query, key and values are convolved. The gates of its outputs follow them.
constexpr int CHANNELS = 2 * KEY_DIM + GROUP * VALUE_DIM, PROJECTED = CHANNELS + GROUP * VALUE_DIM;

INLINE i64 conv_state_index(int slot, int key_head, int place, int channel) {
  return ((i64(slot) * KEY_HEADS + key_head) * BACK + place) * CHANNELS + channel;
}

// `offset` counts from the row's first token. A negative one reaches into its state.
INLINE float input_at(const float* projected, const float* conv_state, StateRow row, int key_head, int offset,
                      int channel) {
  if (offset >= 0) return projected[(i64(row.first + offset) * KEY_HEADS + key_head) * PROJECTED + channel];
  return row.source == NO_SLOT ? 0
                               : conv_state[conv_state_index(row.source, key_head, BACK + offset, channel)];
}
