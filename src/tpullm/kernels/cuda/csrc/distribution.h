// One row of logits as a truncated distribution. A thread block takes the row, and a warp a group of its ids.
// kernels/xla/sampling_ops.py explains the method.
#pragma once

#include "common.h"

constexpr int GROUP = 256, GROUPS = (VALID_IDS + GROUP - 1) / GROUP;
constexpr int NO_TOKEN = -1;
constexpr int WARPS = THREADS / WARP;
static_assert(SHARED_BYTES >= 2 * (GROUPS + WARPS) * sizeof(float));

struct Row {
  const float* logits;
  float* peaks;  // each group's, in shared memory
  float* sums;   // each group's part of the latest `sum_from`, in shared memory
  float peak, temperature, min_p;
  float steepness;  // turns a logit below the peak into the power of two that is its mass
  float cut;        // the least logit that top_k keeps
};

INLINE float logit_of(const Row& row, int id) { return id < VALID_IDS ? row.logits[id] : MINUS_INFINITY; }

INLINE float scaled(const Row& row, float logit) { return (logit - row.peak) / row.temperature; }

INLINE float mass_of(const Row& row, float logit) {
  const float mass = power_of_two((logit - row.peak) * row.steepness);
  return mass >= row.min_p && logit >= row.cut ? mass : 0;
}

// Sums weight(logit) over the logits from `floor` up. Most groups have none of those, and are not read.
template <class Weight>
INLINE float sum_from(const Row& row, float floor, Weight weight) {
  __syncthreads();  // the last sums have been read
  for (int group = warp_index(); group < GROUPS; group += WARPS) {
    float sum = 0;
    if (row.peaks[group] >= floor) {
      float logits[GROUP / WARP];  // all are asked for before any is used
#pragma unroll
      for (int i = 0; i < GROUP / WARP; ++i)
        logits[i] = logit_of(row, group * GROUP + i * WARP + lane_index());
#pragma unroll
      for (int i = 0; i < GROUP / WARP; ++i) sum += logits[i] >= floor ? weight(logits[i]) : 0;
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

struct Candidate {
  float value;
  int index;
};

INLINE Candidate best_in_warp(Candidate best) {
  for (int distance = 1; distance < WARP; distance *= 2) {
    const int lane = lane_index() ^ distance;
    const Candidate other = {shuffle(best.value, lane), shuffle(best.index, lane)};
    if (other.value > best.value || (other.value == best.value && other.index < best.index)) best = other;
  }
  return best;
}

// The first index below `count` with the highest value.
template <class Value>
INLINE int argmax(int count, Value value) {
  Candidate best = {MINUS_INFINITY, 0};
  for (int i = threadIdx.x; i < count; i += THREADS) {
    const float candidate = value(i);
    if (candidate > best.value) best = {candidate, i};
  }
  best = best_in_warp(best);
  Candidate* const by_warp = reinterpret_cast<Candidate*>(shared_memory()) + GROUPS;
  __syncthreads();  // the last candidates have been read
  if (lane_index() == 0) by_warp[warp_index()] = best;
  __syncthreads();  // every warp's candidate is there
  return best_in_warp(by_warp[min(lane_index(), WARPS - 1)]).index;
}

// Its peak is NaN if any logit is.
INLINE Row read_row(const float* logits, float temperature, float min_p, int top_k) {
  float* const shared = reinterpret_cast<float*>(shared_memory());
  Row row = {logits, shared, shared + GROUPS, MINUS_INFINITY, temperature > 0 ? temperature : 1, min_p};
  row.steepness = fminf(LOG2_E / row.temperature, 3e38f);
  auto higher = [](float a, float b) { return a > b || a != a ? a : b; };
  auto highest_in_warp = [&](float x) {
    for (int distance = 1; distance < WARP; distance *= 2) x = higher(x, shuffle(x, lane_index() ^ distance));
    return x;
  };
#pragma unroll 4
  for (int group = warp_index(); group < GROUPS; group += WARPS) {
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
