// Draws a token for each row, with the noise of the XLA form, so that a seed means the same on every device.
#include "distribution.h"

struct Key {
  u32 first, second;
};

// Threefry-2x32 of the counter (0, number). That is `jax.random.fold_in`, and also gives an array's random
// bits.
INLINE Key fold_in(Key key, u32 number) {
  constexpr int ROTATIONS[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const u32 schedule[3] = {key.first, key.second, key.first ^ key.second ^ 0x1BD11BDA};
  u32 a = schedule[0], b = number + schedule[1];
#pragma unroll
  for (int round = 0; round < 5; ++round) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int rotation = ROTATIONS[round % 2][i];
      a += b;
      b = (b << rotation | b >> (32 - rotation)) ^ a;
    }
    a += schedule[(round + 1) % 3];
    b += schedule[(round + 2) % 3] + round + 1;
  }
  return {a, b};
}

INLINE float gumbel(Key key, int index) {
  const Key bits = fold_in(key, index);
  const float uniform = __uint_as_float((bits.first ^ bits.second) >> 9 | 0x3F800000) - 1;
  return -logf(-logf(fmaxf(uniform, 0x1p-126f)));
}

// A token outside the nucleus rules out itself and all below it, and the draw is made again among the rest.
INLINE int draw(const Row& row, float total, float top_p, Key row_key) {
  float floor = MINUS_INFINITY;
  auto mass_above_floor = [&](float logit) { return logit > floor ? mass_of(row, logit) : 0; };
  for (int attempt = 0;; ++attempt) {
    const Key key = fold_in(row_key, attempt);
    auto perturbed = [&](float mass, int index) {
      return mass > 0 ? logf(mass) + gumbel(key, index) : MINUS_INFINITY;
    };
    const int first = GROUP * argmax(GROUPS, [&](int i) { return perturbed(row.sums[i], GROUP + i); });
    const int token = first + argmax(GROUP, [&](int i) {
                        return perturbed(mass_above_floor(logit_of(row, first + i)), i);
                      });
    if (top_p >= 1) return token;
    floor = logit_of(row, token);
    const float above = sum_from(row, floor, mass_above_floor);
    if (!(above > 0 && above >= top_p * total)) return token;
  }
}

KERNEL sample(const float* __restrict__ logits, const float* temperature, const float* top_p,
              const float* min_p, const int* top_k, const int* seeds, const int* counters, int* tokens) {
  const int r = blockIdx.x;
  const Row row = read_row(logits + i64(r) * VOCAB, temperature[r], min_p[r], top_k[r]);
  const float total =
      temperature[r] > 0 ? sum_from(row, row.cut, [&](float x) { return mass_of(row, x); }) : 0;
  int token = NO_TOKEN;
  if (total > 0) {
    token = draw(row, total, top_p[r], fold_in({u32(seeds[2 * r]), u32(seeds[2 * r + 1])}, counters[r]));
  } else if (row.peak > MINUS_INFINITY) {
    const int first = GROUP * argmax(GROUPS, [&](int i) { return row.peaks[i]; });
    token = first + argmax(GROUP, [&](int i) { return logit_of(row, first + i); });
  }
  if (threadIdx.x == 0) tokens[r] = token;
}
