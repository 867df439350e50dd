// The end of attention, which is the same whether a query's keys were split between thread blocks or not.
#pragma once

#include "common.h"

// A thread takes this many neighbouring dimensions of the values, and moves them in one access.
constexpr int RUN = VALUE_DIM % 4 ? 1 : 4;
constexpr int PARTIAL_SIZE = VALUE_DIM + 4;

template <class Number>
struct alignas(RUN * sizeof(Number)) Run {
  Number numbers[RUN];
};

// A softmax over some of a query's keys, not yet divided by its total. Scores are in units of log 2, since
// that is the power that a card has an instruction for.
struct Softmax {
  float peak, total;
  Run<float> weighted;
};

// Reads a row of SIZE weighted values, which the peak and the total follow.
template <int SIZE>
INLINE Softmax softmax_in(const float* row, int dim) {
  return {row[SIZE], row[SIZE + 1], *reinterpret_cast<const Run<float>*>(row + dim)};
}

INLINE Softmax plus(Softmax a, Softmax b) {
  const float peak = fmaxf(a.peak, b.peak);
  const float a_scale = power_of_two(a.peak - peak), b_scale = power_of_two(b.peak - peak);
  Softmax sum = {peak, a.total * a_scale + b.total * b_scale};
#pragma unroll
  for (int i = 0; i < RUN; ++i) {
    sum.weighted.numbers[i] = a.weighted.numbers[i] * a_scale + b.weighted.numbers[i] * b_scale;
  }
  return sum;
}

// The queries of one KV head are numbered by token, and then by their place in its group.
INLINE i64 head_of(int query, int kv_head) {
  return (i64(query / GROUP) * KV_HEADS + kv_head) * GROUP + query % GROUP;
}

INLINE i64 partial_offset(int partial, int kv_head, int query_in_tile) {
  return ((i64(partial) * KV_HEADS + kv_head) * QUERY_TILE + query_in_tile) * PARTIAL_SIZE;
}

INLINE void finish(Softmax softmax, int query, int kv_head, int dim, const float* sinks, const float* v_scale,
                   T* out) {
  if constexpr (HAS_SINKS) softmax = plus(softmax, {sinks[kv_head * GROUP + query % GROUP] * LOG2_E, 1});
  const float factor = (HAS_V_SCALE ? *v_scale : 1) / softmax.total;
  Run<T> result;
#pragma unroll
  for (int i = 0; i < RUN; ++i) result.numbers[i] = narrow<T>(softmax.weighted.numbers[i] * factor);
  *reinterpret_cast<Run<T>*>(out + head_of(query, kv_head) * VALUE_DIM + dim) = result;
}
