// The logits of the distribution that sample.cu draws from.
#include "distribution.h"

KERNEL truncated(const float* __restrict__ logits, const float* temperature, const float* top_p,
                 const float* min_p, const int* top_k, const int* chosen, float* __restrict__ result) {
  const int r = blockIdx.x;
  const Row row = read_row(logits + i64(r) * VOCAB, temperature[r], min_p[r], top_k[r]);
  auto mass = [&](float logit) { return mass_of(row, logit); };
  const float nucleus = top_p[r] < 1 ? top_p[r] * sum_from(row, row.cut, mass) : 0;
  // Rounding at the edge of the nucleus must not leave out the token that was drawn.
  const float floor = fminf(threshold(row, nucleus, mass), logit_of(row, max(chosen[r], 0)));
  const bool keeps_massless = min_p[r] == 0 && top_k[r] == 0;
  for (int id = threadIdx.x; id < VALID_IDS; id += THREADS) {
    const float logit = row.logits[id];
    const bool kept = logit >= floor && (keeps_massless || mass(logit) > 0);
    result[i64(r) * VALID_IDS + id] = kept ? scaled(row, logit) : MINUS_INFINITY;
  }
}
