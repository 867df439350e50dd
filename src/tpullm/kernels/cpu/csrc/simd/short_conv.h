// A short convolution between two gates. No channel depends on another, so a task takes a run of them.
#pragma once

#include "history.h"

namespace tpullm {
namespace {

inline void run_short_conv(const RecurrentJob& job) {
  constexpr Size kRun = 256;
  const Size runs = divide_up(job.channels, kRun);
  parallel(job.num_rows * runs, job.live_tokens * job.channels * job.width / 2, [&](Size task) {
    const StateRow& row = job.rows[task / runs];
    const History history(job, row, 0);
    const Size first = task % runs * kRun, count = least(kRun, job.channels - first);
    float convolved[kRun];
    for (Size offset = 0; offset < row.count; ++offset) {
      history.convolve(offset, first, count, convolved);
      const float* gates = history.projected(offset) + job.channels + first;
      float* out = history.out(offset) + first;
      for (Size i = 0; i < count; i += kLanes) {
        store(out + i, load(convolved + i) * load(gates + i, count - i), count - i);
      }
    }
    history.keep_inputs(first, count);
  });
}

}  // namespace
}  // namespace tpullm
