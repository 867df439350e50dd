// Keeps the last inputs of each row's convolution.
#include "recurrent.h"

// `new_conv_state` is the memory of `conv_state`. `after` is not read: it makes XLA run delta_net.cu first.
KERNEL conv_state(const float* conv_state, const float* projected, const int* table, const float* after,
                  float* new_conv_state) {
  const StateRow row = reinterpret_cast<const StateRow*>(table)[blockIdx.x];
  const int key_head = blockIdx.y;
  if (row.count == 0 || row.target == NO_SLOT) return;
  for (int channel = threadIdx.x; channel < CHANNELS; channel += THREADS) {
    for (int place = 0; place < BACK; ++place) {  // in place, each input moves to where one has been read
      const float input = input_at(projected, conv_state, row, key_head, row.kept - BACK + place, channel);
      new_conv_state[conv_state_index(row.target, key_head, place, channel)] = input;
    }
  }
}
