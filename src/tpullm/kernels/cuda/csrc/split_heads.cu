// Splits a projection into queries, keys and values, with an RMS norm and RoPE for the first two. A warp
// takes a head.
#include "common.h"

constexpr int MEMBERS = GROUP + 2;

KERNEL split_heads(const float* __restrict__ qkv, const float* __restrict__ cos_sin, const Gain* q_gain,
                   const Gain* k_gain, T* __restrict__ q, T* __restrict__ k, T* __restrict__ v) {
  const int token = blockIdx.x, head = blockIdx.y * (THREADS / WARP) + warp_index();
  if (head >= KV_HEADS * MEMBERS) return;
  const i64 kv_head = i64(token) * KV_HEADS + head / MEMBERS;
  const int member = head % MEMBERS;
  const float* const x = qkv + (kv_head * MEMBERS + member) * HEAD_DIM;
  if (member == GROUP + 1) {
    for (int i = lane_index(); i < HEAD_DIM; i += WARP) v[kv_head * HEAD_DIM + i] = narrow<T>(x[i]);
    return;
  }

  float squares = 0;
  for (int i = lane_index(); i < HEAD_DIM; i += WARP) squares += x[i] * x[i];
  const float scale = 1 / sqrtf(sum_across<WARP>(squares) / HEAD_DIM + EPS);
  const Gain* const gain = member < GROUP ? q_gain : k_gain;
  auto normalized = [&](int i) { return x[i] * scale * (widen(gain[i]) + OFFSET); };

  T* const out = member < GROUP ? q + (kv_head * GROUP + member) * HEAD_DIM : k + kv_head * HEAD_DIM;
  for (int i = lane_index(); i < PAIRS; i += WARP) {
    const float cos = cos_sin[token * PAIRS + i], sin = cos_sin[(TOKENS + token) * PAIRS + i];
    const float first = normalized(i), second = normalized(PAIRS + i);
    out[i] = narrow<T>(first * cos - second * sin);
    out[PAIRS + i] = narrow<T>(second * cos + first * sin);
  }
  for (int i = 2 * PAIRS + lane_index(); i < HEAD_DIM; i += WARP) out[i] = narrow<T>(normalized(i));
}
