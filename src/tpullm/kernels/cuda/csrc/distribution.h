// One row of logits as a truncated distribution. A thread block takes the row, and a warp a group of its ids.
// kernels/xla/sampling_ops.py explains the method.
#pragma once

#include "common.h"

constexpr int GROUP = 256, GROUPS = (VALID_IDS + GROUP - 1) / GROUP;
constexpr int NO_TOKEN = -1;
static_assert(SHARED_BYTES >= 2 * GROUPS * sizeof(float));

struct Row {
  const float* logits;
  float* peaks;  // each group's, in shared memory
  float* sums;   // each group's part of the latest `sum_from`, in shared memory
  float peak, temperature, min_p;
  float cut;  // the least logit that top_k keeps
};

INLINE float logit_of(const Row& row, int id) { return id < VALID_IDS ? row.logits[id] : MINUS_INFINITY; }

INLINE float scaled(const Row& row, float logit) { return (logit - row.peak) / row.temperature; }

INLINE float mass_of(const Row& row, float logit) {
  const float mass = expf(scaled(row, logit));
  return mass >= row.min_p && logit >= row.cut ? mass : 0;
}

// Sums weight(logit) over the logits from `floor` up. Most groups have none of those, and are not read.
template <class Weight>
INLINE float sum_from(const Row& row, float floor, Weight weight) {
  __syncthreads();  // the last sums have been read
  for (int group = warp_index(); group < GROUPS; group += THREADS / WARP) {
    float sum = 0;
    if (row.peaks[group] >= floor) {
#pragma unroll
      for (int i = 0; i < GROUP / WARP; ++i) {
        const float logit = logit_of(row, group * GROUP + i * WARP + lane_index());
        if (logit >= floor) sum += weight(logit);
      }
      sum = sum_across<WARP>(sum);
    }
    if (lane_index() == 0) row.sums[group] = sum;
  }
  __syncthreads();  // every group's sum is there
  float total = 0;
  for (int group = lane_index(); group < GROUPS; group += WARP) total += row.sums[group];
  return sum_across<WARP>(total);
}

// The float that has this place among all floats, in the order of their values.
INLINE float float_at(u32 order) {
  const float value = __uint_as_float(order >> 31 ? order ^ 0x80000000 : ~order);
  return value != value && !(order >> 31) ? MINUS_INFINITY : value;
}

// Finds the cut that keeps the fewest top logits whose weights sum to `wanted`, or -infinity if that is 0.
template <class Weight>
INLINE float threshold(const Row& row, float wanted, Weight weight) {
  u32 order = 0;
  for (u32 bit = 0x80000000; bit && wanted != 0; bit >>= 1) {
    const float sum = sum_from(row, float_at(order | bit), weight);
    if (sum >= wanted) order |= bit;
    if (sum == wanted) break;
  }
  return float_at(order);
}

// The first index below `count` with the highest value. Each warp finds it for itself.
template <class Value>
INLINE int argmax(int count, Value value) {
  float best = MINUS_INFINITY;
  int index = 0;
  for (int i = lane_index(); i < count; i += WARP) {
    const float candidate = value(i);
    if (candidate > best) best = candidate, index = i;
  }
  for (int distance = 1; distance < WARP; distance *= 2) {
    const float other = shuffle(best, lane_index() ^ distance);
    const int other_index = shuffle(index, lane_index() ^ distance);
    if (other > best || (other == best && other_index < index)) best = other, index = other_index;
  }
  return index;
}

// Its peak is NaN if any logit is.
INLINE Row read_row(const float* logits, float temperature, float min_p, int top_k) {
  float* const shared = reinterpret_cast<float*>(shared_memory());
  Row row = {logits, shared, shared + GROUPS, MINUS_INFINITY, temperature > 0 ? temperature : 1, min_p, 0};
  auto higher = [](float a, float b) { return a > b || a != a ? a : b; };
  auto highest_in_warp = [&](float x) {
    for (int distance = 1; distance < WARP; distance *= 2) x = higher(x, shuffle(x, lane_index() ^ distance));
    return x;
  };
  for (int group = warp_index(); group < GROUPS; group += THREADS / WARP) {
    float peak = MINUS_INFINITY;
#pragma unroll
    for (int i = 0; i < GROUP / WARP; ++i)
      peak = higher(peak, logit_of(row, group * GROUP + i * WARP + lane_index()));
    peak = highest_in_warp(peak);
    if (lane_index() == 0) row.peaks[group] = peak;
  }
  __syncthreads();  // every group's peak is there
  for (int group = lane_index(); group < GROUPS; group += WARP) row.peak = higher(row.peak, row.peaks[group]);
  row.peak = highest_in_warp(row.peak);
  row.cut = threshold(row, top_k, [](float) { return 1.0f; });
  return row;
}
