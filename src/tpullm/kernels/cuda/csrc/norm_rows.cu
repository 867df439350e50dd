// Normalizes each row, and rounds it for the product that follows. XLA takes two launches for that on a T4.
#include "common.h"

constexpr int WARPS = THREADS / WARP;
static_assert(SHARED_BYTES >= 2 * WARPS * sizeof(float));

// `sums` has room for a number from each warp.
template <class Term>
INLINE float mean_of(float* sums, Term term) {
  float sum = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < SIZE; i += THREADS) sum += term(i);
  sum = sum_across<WARP>(sum);
  if (lane_index() == 0) sums[warp_index()] = sum;
  __syncthreads();  // every warp's sum is there
  return sum_across<WARP>(lane_index() < WARPS ? sums[lane_index()] : 0) / SIZE;
}

KERNEL norm_rows(const float* __restrict__ x, const Gain* __restrict__ gain, const Gain* __restrict__ bias,
                 T* __restrict__ y) {
  const float* const row = x + i64(blockIdx.x) * SIZE;
  float* const sums = reinterpret_cast<float*>(shared_memory());
  const float mean = CENTRED ? mean_of(sums + WARPS, [&](int i) { return row[i]; }) : 0;
  const float scale =
      1 / sqrtf(mean_of(sums, [&](int i) { return (row[i] - mean) * (row[i] - mean); }) + EPS);
#pragma unroll 8
  for (int i = threadIdx.x; i < SIZE; i += THREADS) {
    const float scaled = (row[i] - mean) * scale * (HAS_GAIN ? widen(gain[i]) + OFFSET : 1);
    y[i64(blockIdx.x) * SIZE + i] = narrow<T>(HAS_BIAS ? scaled + widen(bias[i]) : scaled);
  }
}
