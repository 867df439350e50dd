// All of a gated delta net that need not wait for the token before: the convolution, the norms and the rates.
// A warp takes one token's query, key or values, for one key head.
#include "recurrent.h"

static_assert(COLUMNS == WARP);

INLINE float sigmoid(float x) { return __fdividef(1, 1 + power_of_two(-LOG2_E * x)); }
INLINE float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(fminf(x, -x))); }

// Returns the row that holds a token, or -1 for padding.
INLINE int row_of(int token, const StateRow* rows) {
  int found = 0;
  for (int i = lane_index(); i < ROWS; i += WARP) {
    if (token >= rows[i].first && token < rows[i].first + rows[i].count) found = i + 1;
  }
  return sum_across<WARP>(found) - 1;
}

KERNEL convolve(const float* __restrict__ conv_state, const float* __restrict__ projected,
                const float* __restrict__ rates, const int* __restrict__ table,
                const float* __restrict__ conv_weight, const float* log_rate, const float* rate_bias,
                float* __restrict__ inputs) {
  const StateRow* const rows = reinterpret_cast<const StateRow*>(table);
  const int token = blockIdx.x / KEY_HEADS, key_head = blockIdx.x % KEY_HEADS, index = row_of(token, rows);
  if (index < 0) return;
  const StateRow row = rows[index];
  DeltaInputs& result = reinterpret_cast<DeltaInputs*>(inputs)[i64(token) * KEY_HEADS + key_head];
  auto convolved = [&](int channel) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      const float input =
          input_at(projected, conv_state, row, key_head, token - row.first - BACK + i, channel);
      sum += conv_weight[(key_head * WIDTH + i) * CHANNELS + channel] * input;
    }
    return sum * sigmoid(sum);
  };

  if (warp_index() < 2) {
    constexpr int PER_LANE = (PADDED_KEYS + WARP - 1) / WARP;
    const bool is_query = warp_index() == 0;
    float own[PER_LANE], squares = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      const int key = i * WARP + lane_index();
      own[i] = key < KEY_DIM ? convolved(warp_index() * KEY_DIM + key) : 0;
      squares += own[i] * own[i];
    }
    const float scale = 1 / sqrtf((sum_across<WARP>(squares) + 1e-6f) * (is_query ? KEY_DIM : 1));
    float* const vector = is_query ? result.shared.q : result.shared.k;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      if (i * WARP + lane_index() < PADDED_KEYS) vector[i * WARP + lane_index()] = own[i] * scale;
    }
    return;
  }

  for (int member = warp_index() - 2; member < GROUP; member += THREADS / WARP - 2) {
    Values* const tiles = result.values[member];
#pragma unroll 4
    for (int tile = 0; tile < COLUMN_TILES; ++tile) {
      const int column = tile * COLUMNS + lane_index();
      const int channel = 2 * KEY_DIM + member * VALUE_DIM + column;
      tiles[tile].v[lane_index()] = column < VALUE_DIM ? convolved(channel) : 0;
    }
    const int head = key_head * GROUP + member;
    const float* own_rates = rates + (i64(token) * KEY_HEADS + key_head) * 2 * GROUP + member;
    for (int tile = lane_index(); tile < COLUMN_TILES; tile += WARP) {
      tiles[tile].beta = sigmoid(own_rates[0]);
      tiles[tile].decay = expf(-expf(log_rate[head]) * softplus(own_rates[GROUP] + rate_bias[head]));
    }
  }
}
