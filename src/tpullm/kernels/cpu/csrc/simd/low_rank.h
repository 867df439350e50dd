// What adapters add to a product. A row costs its own adapter alone.
#pragma once

#include "norm.h"
#include "tile.h"

namespace tpullm {
namespace {

constexpr int kAdaptedRows = 4;

template <int kRows>
void adapt(const LowRankJob& job, Size row, float* low) {
  const Size slot = job.slots[row];
  for (Size i = 0; i < job.rank; ++i) {
    const float* down = job.down + (slot * job.rank + i) * job.inputs;
    Floats sums[kRows] = {};
    for (Size column = 0; column < job.inputs; column += kLanes) {
      const Floats weights = load(down + column, job.inputs - column);
      UNROLL for (int r = 0; r < kRows; ++r) {
        sums[r] = fused(weights, load(job.x + (row + r) * job.inputs + column, job.inputs - column), sums[r]);
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r) low[i * kRows + r] = sum_of(sums[r]);
  }
  for (Size column = 0; column < job.outputs; column += kLanes) {
    Floats sums[kRows] = {};
    for (Size i = 0; i < job.rank; ++i) {
      const Floats weights =
          load(job.up + (slot * job.rank + i) * job.outputs + column, job.outputs - column);
      UNROLL for (int r = 0; r < kRows; ++r) sums[r] = fused(weights, splat(low[i * kRows + r]), sums[r]);
    }
    UNROLL for (int r = 0; r < kRows; ++r)
        store(job.y + (row + r) * job.outputs + column, sums[r], job.outputs - column);
  }
}

void run_low_rank(const LowRankJob& job) {
  const Size cycles = job.rows * job.rank * (job.inputs + job.outputs) / kLanes;
  parallel(divide_up(job.rows, kAdaptedRows), cycles, [&](Size task) {
    float* low = Scratch<1>(Owner::kTask, {job.rank * kAdaptedRows}).next<float>();
    const Size stop = least(job.rows, (task + 1) * kAdaptedRows);
    for (Size row = task * kAdaptedRows, count; row < stop; row += count) {
      for (count = 1; row + count < stop && job.slots[row + count] == job.slots[row];) ++count;
      if (job.slots[row] < 0) {
        __builtin_memset(job.y + row * job.outputs, 0, count * job.outputs * sizeof(float));
      } else {
        with_constant<kAdaptedRows>(count, [&](auto rows) { adapt<rows.value>(job, row, low); });
      }
    }
  });
}

}  // namespace
}  // namespace tpullm
