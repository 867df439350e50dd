// A gated delta net's convolution and delta rule. A state stays in registers for all of its row's tokens.
//
// The columns of a state never meet, so a thread block takes COLUMNS of one value head's. A quad takes one of
// those, and each of its members four keys in every sixteen.
#include "recurrent.h"

constexpr int HEADS = KEY_HEADS * GROUP, COLUMNS = THREADS / 4,
              COLUMN_TILES = (VALUE_DIM + COLUMNS - 1) / COLUMNS;
constexpr int PADDED_KEYS = (KEY_DIM + 15) / 16 * 16, OWN_KEYS = PADDED_KEYS / 4;

struct alignas(16) Token {
  float q[PADDED_KEYS], k[PADDED_KEYS], v[COLUMNS];
  float q_scale, k_scale, decay, beta;  // the scales normalize the query and the key
};
static_assert(SHARED_BYTES >= TOKEN_TILE * sizeof(Token));

INLINE int own_key(int i) { return 16 * (i / 4) + 4 * quad_member() + i % 4; }
INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }
INLINE float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(fminf(x, -x))); }

INLINE float inverse_length(const float (&vector)[PADDED_KEYS]) {
  float squares = 0;
  for (int key = lane_index(); key < PADDED_KEYS; key += WARP) squares += vector[key] * vector[key];
  return 1 / sqrtf(sum_across<WARP>(squares) + 1e-6f);
}

// Takes one column of the state through a token, and returns what the token's query reads from it.
INLINE float apply_rule(float (&state)[OWN_KEYS], const Token& token) {
  float held = 0, read = 0;
#pragma unroll
  for (int i = 0; i < OWN_KEYS; ++i) {
    state[i] *= token.decay;
    held += token.k[own_key(i)] * state[i];
  }
  const float error = token.v[threadIdx.x / 4] - sum_across<4>(held) * token.k_scale;
  const float change = error * token.beta * token.k_scale;
#pragma unroll
  for (int i = 0; i < OWN_KEYS; ++i) {
    state[i] += token.k[own_key(i)] * change;
    read += token.q[own_key(i)] * state[i];
  }
  return sum_across<4>(read) * token.q_scale;
}

// `new_ssm_state` is the memory of `ssm_state`.
KERNEL delta_net(const float* __restrict__ conv_state, const float* ssm_state,
                 const float* __restrict__ projected, const float* __restrict__ rates,
                 const int* __restrict__ table, const float* __restrict__ conv_weight, const float* log_rate,
                 const float* rate_bias, float* __restrict__ out, float* new_ssm_state) {
  const StateRow row = reinterpret_cast<const StateRow*>(table)[blockIdx.x / (HEADS * COLUMN_TILES)];
  if (row.count == 0) return;
  const int head = blockIdx.x / COLUMN_TILES % HEADS, key_head = head / GROUP;
  const int first_column = blockIdx.x % COLUMN_TILES * COLUMNS, column = first_column + threadIdx.x / 4;
  auto is_real = [&](int i) { return own_key(i) < KEY_DIM && column < VALUE_DIM; };
  auto place = [&](int slot, int i) {
    return ((i64(slot) * HEADS + head) * KEY_DIM + own_key(i)) * VALUE_DIM + column;
  };
  auto convolved = [&](int offset, int channel) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      const float input = input_at(projected, conv_state, row, key_head, offset - BACK + i, channel);
      sum += conv_weight[(key_head * WIDTH + i) * CHANNELS + channel] * input;
    }
    return sum * sigmoid(sum);
  };

  float state[OWN_KEYS];
#pragma unroll
  for (int i = 0; i < OWN_KEYS; ++i)
    state[i] = row.source != NO_SLOT && is_real(i) ? ssm_state[place(row.source, i)] : 0;

  Token* const tokens = reinterpret_cast<Token*>(shared_memory());
  for (int done = 0; done < row.count; done += TOKEN_TILE) {
    const int count = min(TOKEN_TILE, row.count - done);
    for (int i = threadIdx.x; i < count * PADDED_KEYS; i += THREADS) {
      const int t = i / PADDED_KEYS, key = i % PADDED_KEYS;
      tokens[t].q[key] = key < KEY_DIM ? convolved(done + t, key) : 0;
      tokens[t].k[key] = key < KEY_DIM ? convolved(done + t, KEY_DIM + key) : 0;
    }
    for (int i = threadIdx.x; i < count * COLUMNS; i += THREADS) {
      const int t = i / COLUMNS, value = first_column + i % COLUMNS;
      const int channel = 2 * KEY_DIM + head % GROUP * VALUE_DIM + value;
      tokens[t].v[i % COLUMNS] = value < VALUE_DIM ? convolved(done + t, channel) : 0;
    }
    __syncthreads();  // the tile's queries and keys are there

    for (int t = warp_index(); t < count; t += THREADS / WARP) {
      const float q_scale = inverse_length(tokens[t].q) / sqrtf(KEY_DIM),
                  k_scale = inverse_length(tokens[t].k);
      if (lane_index() > 0) continue;
      const float* own_rates =
          rates + (i64(row.first + done + t) * KEY_HEADS + key_head) * 2 * GROUP + head % GROUP;
      tokens[t].q_scale = q_scale;
      tokens[t].k_scale = k_scale;
      tokens[t].beta = sigmoid(own_rates[0]);
      tokens[t].decay = expf(-expf(log_rate[head]) * softplus(own_rates[GROUP] + rate_bias[head]));
    }
    __syncthreads();  // so are their scales

    for (int t = 0; t < count; ++t) {
      const float read = apply_rule(state, tokens[t]);
      const i64 token = row.first + done + t;
      if (quad_member() == 0 && column < VALUE_DIM) out[(token * HEADS + head) * VALUE_DIM + column] = read;
      if (done + t + 1 == row.kept && row.target != NO_SLOT) {
#pragma unroll
        for (int i = 0; i < OWN_KEYS; ++i) {
          if (is_real(i)) new_ssm_state[place(row.target, i)] = state[i];
        }
      }
    }
    __syncthreads();  // nobody reads the tile any more
  }
}
