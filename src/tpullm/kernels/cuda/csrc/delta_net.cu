// The delta rule. A state stays in registers for all of its row's tokens.
//
// The columns of a state never meet, so a thread block takes COLUMNS of one value head's. LANES lanes share
// OWN_COLUMNS of those, and each takes four keys at a time.
#include "recurrent.h"

constexpr int HEADS = KEY_HEADS * GROUP, OWN_COLUMNS = COLUMNS * LANES / THREADS;
constexpr int OWN_KEYS = PADDED_KEYS / LANES;
using State = float[OWN_COLUMNS][OWN_KEYS];

struct Token {
  QueryAndKey shared;
  Values values;
};
static_assert(SHARED_BYTES >= STAGES * TOKEN_TILE * sizeof(Token));

INLINE int own_key(int i) { return 4 * (LANES * (i / 4) + threadIdx.x % LANES) + i % 4; }
INLINE int own_column(int j) { return threadIdx.x / LANES * OWN_COLUMNS + j; }

// Four sums at once, since each term of one would wait for the last.
INLINE float dot(const float (&vector)[PADDED_KEYS], const float (&column)[OWN_KEYS]) {
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < OWN_KEYS; ++i) sums[i % 4] += vector[own_key(i)] * column[i];
  return sum_across<LANES>((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Takes one column of the state through a token, and returns what the token's query reads from it.
INLINE float apply_rule(float (&column)[OWN_KEYS], const Token& token, float value) {
  const float decay = token.values.decay;
  const float change = (value - decay * dot(token.shared.k, column)) * token.values.beta;
#pragma unroll
  for (int i = 0; i < OWN_KEYS; ++i) column[i] = decay * column[i] + token.shared.k[own_key(i)] * change;
  return dot(token.shared.q, column);
}

// Keeps the last inputs of a row's convolution, which the blocks of a key head share out.
INLINE void keep_inputs(StateRow row, int key_head, const float* projected, const float* conv_state,
                        float* new_conv_state) {
  constexpr int BLOCKS = GROUP * COLUMN_TILES;
  for (int channel = blockIdx.x % BLOCKS * THREADS + threadIdx.x; channel < CHANNELS;
       channel += BLOCKS * THREADS) {
    float kept[BACK];
#pragma unroll
    for (int place = 0; place < BACK; ++place) {
      kept[place] = input_at(projected, conv_state, row, key_head, row.kept - BACK + place, channel);
    }
#pragma unroll
    for (int place = 0; place < BACK; ++place) {
      new_conv_state[conv_state_index(row.target, key_head, place, channel)] = kept[place];
    }
  }
}

// `new_conv_state` is the memory of `conv_state`, and `new_ssm_state` that of `ssm_state`.
KERNEL delta_net(const float* conv_state, const float* ssm_state, const float* __restrict__ projected,
                 const float* __restrict__ inputs, const int* __restrict__ table, float* __restrict__ out,
                 float* new_conv_state, float* new_ssm_state) {
  const StateRow row = reinterpret_cast<const StateRow*>(table)[blockIdx.x / (HEADS * COLUMN_TILES)];
  if (row.count == 0) return;
  const int head = blockIdx.x / COLUMN_TILES % HEADS, key_head = head / GROUP;
  const int column_tile = blockIdx.x % COLUMN_TILES;
  auto column = [&](int j) { return column_tile * COLUMNS + own_column(j); };
  auto has_column = [&](int j) { return VALUE_DIM % COLUMNS == 0 || column(j) < VALUE_DIM; };

  State state = {};
  auto with_slot = [&](int slot, auto move) {
#pragma unroll
    for (int n = 0; n < OWN_KEYS * OWN_COLUMNS; ++n) {
      const int i = n / OWN_COLUMNS, j = n % OWN_COLUMNS;
      const i64 place = ((i64(slot) * HEADS + head) * KEY_DIM + own_key(i)) * VALUE_DIM + column(j);
      if ((KEY_DIM == PADDED_KEYS || own_key(i) < KEY_DIM) && has_column(j)) move(state[j][i], place);
    }
  };
  if (row.source != NO_SLOT) with_slot(row.source, [&](float& x, i64 place) { x = ssm_state[place]; });

  Token* const stages = reinterpret_cast<Token*>(shared_memory());
  auto load = [&](int tile, int stage) {
    const int count = min(TOKEN_TILE, row.count - tile * TOKEN_TILE);
    for (int t = threadIdx.x / COPY_LANES; t < count; t += THREADS / COPY_LANES) {
      const i64 token = row.first + tile * TOKEN_TILE + t;
      const DeltaInputs& source = reinterpret_cast<const DeltaInputs*>(inputs)[token * KEY_HEADS + key_head];
      u8* const target = reinterpret_cast<u8*>(&stages[stage * TOKEN_TILE + t]) + own_chunk_offset();
      copy_row<sizeof(QueryAndKey)>(target, &source.shared, true);
      copy_row<sizeof(Values)>(target + sizeof(QueryAndKey), &source.values[head % GROUP][column_tile], true);
    }
  };
  auto compute = [&](int tile, int stage) {
    const int done = tile * TOKEN_TILE, count = min(TOKEN_TILE, row.count - done);
    auto run = [&](int first, int stop) {
#pragma unroll 2
      for (int t = first; t < stop; ++t) {
        const Token& token = stages[stage * TOKEN_TILE + t];
        float read[OWN_COLUMNS];
#pragma unroll
        for (int j = 0; j < OWN_COLUMNS; ++j)
          read[j] = apply_rule(state[j], token, token.values.v[own_column(j)]);
        float* const own_out = out + (i64(row.first + done + t) * HEADS + head) * VALUE_DIM;
#pragma unroll
        for (int j = 0; j < OWN_COLUMNS; ++j) {
          if (threadIdx.x % LANES == 0 && has_column(j)) own_out[column(j)] = read[j];
        }
      }
    };
    // The state is saved after the tokens that are kept, and the drafts then go on from it.
    const bool saves = row.target != NO_SLOT && row.kept > done && row.kept <= done + count;
    const int kept = saves ? row.kept - done : count;
#pragma unroll 1
    for (int part = 0; part <= saves; ++part) {
      run(part ? kept : 0, part ? count : kept);
      if (saves && !part) with_slot(row.target, [&](float x, i64 place) { new_ssm_state[place] = x; });
    }
  };
  pipeline<STAGES>((row.count + TOKEN_TILE - 1) / TOKEN_TILE, load, compute);
  if (row.target != NO_SLOT) keep_inputs(row, key_head, projected, conv_state, new_conv_state);
}
