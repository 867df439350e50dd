// The end of attention, which is the same whether a query's keys were split between thread blocks or not.
#pragma once

#include "common.h"

// Scores are in units of log 2, since that is the power that a card has an instruction for.
constexpr float LOG2_E = 1.4426950408889634f;
constexpr float NO_PEAK = -1e30f;  // -infinity would make NaN

// A softmax over some of a query's keys, for one dimension of the values, not yet divided by its total.
struct Softmax {
  float peak, total, weighted;
};

INLINE Softmax plus(Softmax a, Softmax b) {
  const float peak = fmaxf(a.peak, b.peak);
  const float a_scale = exp2f(a.peak - peak), b_scale = exp2f(b.peak - peak);
  return {peak, a.total * a_scale + b.total * b_scale, a.weighted * a_scale + b.weighted * b_scale};
}

// The queries of one KV head are numbered by token, and then by their place in its group.
INLINE i64 head_of(int query, int kv_head) {
  return (i64(query / GROUP) * KV_HEADS + kv_head) * GROUP + query % GROUP;
}

// A partial result has the weighted values, then the peak and the total.
INLINE i64 partial_offset(int partial, int kv_head, int query_in_tile) {
  return ((i64(partial) * KV_HEADS + kv_head) * QUERY_TILE + query_in_tile) * (VALUE_DIM + 2);
}

INLINE T finish(Softmax softmax, int query, int kv_head, const float* sinks, const float* v_scale) {
  if constexpr (HAS_SINKS) softmax = plus(softmax, {sinks[kv_head * GROUP + query % GROUP] * LOG2_E, 1, 0});
  return narrow<T>(softmax.weighted / softmax.total * (HAS_V_SCALE ? *v_scale : 1));
}
