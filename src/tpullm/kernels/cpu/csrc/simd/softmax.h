// The softmax of rows of logits, for a logprob and for its gradient.
#pragma once

#include "vectors.h"

namespace tpullm {
namespace {

void run_softmax(const SoftmaxJob& job) {
  parallel(job.rows, job.rows * job.width, [&](Size row) {
    const float* const x = job.logits + row * job.width;
    float* const y = job.y ? job.y + row * job.width : nullptr;
    const auto logits = [&](Size i) {
      if (i + kLanes <= job.width) return load(x + i);
      return lane_numbers() < int(job.width - i) ? load(x + i, job.width - i) : splat(-kInfinity);
    };
    Floats peaks = splat(-kInfinity), totals{};
    for (Size i = 0; i < job.width; i += kLanes) peaks = larger(peaks, logits(i));
    const float peak = max_of(peaks);
    // Summing in stretches keeps the rounding of a long row small.
    for (Size start = 0; start < job.width; start += 64 * kLanes) {
      Floats stretch{};
      for (Size i = start; i < least(job.width, start + 64 * kLanes); i += kLanes) {
        const Floats weight = exponential(logits(i) - peak);
        if (y) store(y + i, weight, job.width - i);
        stretch += weight;
      }
      totals += stretch;
    }
    job.logsumexp[row] = peak + __builtin_logf(sum_of(totals));
    if (!y) return;
    const float factor = job.scale[row] / sum_of(totals);
    for (Size i = 0; i < job.width; i += kLanes)
      store(y + i, load(y + i, job.width - i) * factor, job.width - i);
  });
}

}  // namespace
}  // namespace tpullm
