// What training does to each row between its products, in both directions.
#pragma once

#include "norm.h"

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

INLINE Floats slope_of(Floats x, Activation activation) {
  switch (activation) {
    case Activation::kSilu:
      return sigmoid(x) * (1 + x * (1 - sigmoid(x)));
    case Activation::kRelu:
      return x > 0 ? splat(1.f) : Floats{};
    case Activation::kReluSquared:
      return x > 0 ? 2 * x : Floats{};
    case Activation::kGelu:
      return cumulative_normal(x) + .39894228f * x * exponential(-.5f * x * x);
    case Activation::kGeluTanh: {
      const Floats share = sigmoid(1.59576912f * (x + .044715f * x * x * x));
      return share + x * share * (1 - share) * 1.59576912f * (1 + 3 * .044715f * x * x);
    }
    default:
      return splat(1.f);
  }
}

void run_gate(const GateJob& job) {
  const Size width = job.width;
  for_rows(job.rows, 1, job.rows * width, [&](Size row, float*) {
    const float *const gates = job.x + 2 * row * width, *const values = gates + width;
    for (Size i = 0; i < width; i += kLanes) {
      const Size count = width - i;
      const Floats gate = load(gates + i, count), value = load(values + i, count);
      const Floats active = activated(gate, job.activation);
      if (!job.gradient) {
        store(job.y + row * width + i, active * value, count);
        continue;
      }
      const Floats gradient = load(job.gradient + row * width + i, count);
      store(job.y + 2 * row * width + i, gradient * value * slope_of(gate, job.activation), count);
      store(job.y + (2 * row + 1) * width + i, gradient * active, count);
    }
  });
}

// The inverse of `run_split_heads` with no norms, if it is given the sines negated.
void run_join_heads(const HeadsJob& job) {
  const Size size = job.head_dim, half = size / 2, members = job.group + 2;
  const Array qkv{const_cast<float*>(job.qkv), Dtype::kFloat32};
  for_rows(job.tokens, 1, job.tokens * job.kv_heads * members * size, [&](Size token, float*) {
    const float *const cos = job.cos_sin + token * half, *const sin = cos + job.tokens * half;
    for (Size head = token * job.kv_heads; head < (token + 1) * job.kv_heads; ++head) {
      const Size first = head * members * size;
      for (Size i = 0; i < job.group; ++i)
        write_rotated(job.q.as<float>() + (head * job.group + i) * size, cos, sin, half, qkv,
                      first + i * size);
      write_rotated(job.k.as<float>() + head * size, cos, sin, half, qkv, first + job.group * size);
      __builtin_memcpy(qkv.as<float>() + first + (job.group + 1) * size, job.v.as<float>() + head * size,
                       4 * size);
    }
  });
}

}  // namespace
}  // namespace tpullm
