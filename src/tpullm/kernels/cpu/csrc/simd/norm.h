// Norms, alone and on the way from the projection to attention, and sums into the residual stream.
#pragma once

#include "vectors.h"

namespace tpullm {
namespace {

// `width` items of `x` from `first` on, normalized if a norm is given. The last vector of `y` ends in zeros.
inline void read_row(const Array& x, Size first, Size width, const Norm& norm, float* y) {
  Floats total{}, squares{};
  for (Size i = 0; i < width; i += kLanes) {
    const Floats value = load(x, first + i, width - i);
    store(y + i, value);
    total += value, squares = fused(value, value, squares);
  }
  if (!norm.enabled) return;
  if (norm.centred) {
    const float mean = sum_of(total) / width;
    squares = Floats{};
    for (Size i = 0; i < width; i += kLanes) {
      const Floats value = lane_numbers() < int(width - i) ? load(y + i) - mean : Floats{};
      store(y + i, value);
      squares = fused(value, value, squares);
    }
  }
  const float factor = 1 / __builtin_sqrtf(sum_of(squares) / width + norm.eps);
  for (Size i = 0; i < width; i += kLanes) {
    Floats value = load(y + i) * factor;
    if (norm.gain) value *= load(norm.gain, i, width - i) + norm.gain_offset;
    if (norm.bias) value += load(norm.bias, i, width - i);
    store(y + i, value);
  }
}

constexpr Size kRowsInATask = 8;

// Calls `visit(row, room)`, with room for `width` floats and the rest of their last group.
template <class Visit>
void for_rows(Size rows, Size width, Size cycles, const Visit& visit) {
  parallel(divide_up(rows, kRowsInATask), cycles, [&](Size task) {
    float* room = Scratch<1>(Owner::kTask, {round_up(width, kGroup)}).next<float>();
    for (Size row = task * kRowsInATask; row < least(rows, (task + 1) * kRowsInATask); ++row)
      visit(row, room);
  });
}

inline void run_norm(const NormJob& job) {
  for_rows(job.rows, job.width, job.rows * job.width, [&](Size row, float* room) {
    read_row(job.x, row * job.width, job.width, job.norm, room);
    __builtin_memcpy(job.y + row * job.width, room, job.width * sizeof(float));
  });
}

inline void run_add(const AddJob& job) {
  for_rows(job.rows, job.width, job.rows * job.width / 2, [&](Size row, float*) {
    for (Size i = row * job.width, stop = i + job.width; i < stop; i += kLanes) {
      store(job.sum + i, load(job.x + i, stop - i) + job.factor * load(job.y + i, stop - i), stop - i);
    }
  });
}

// Dimension i is paired with dimension i + half.
inline void write_rotated(const float* x, const float* cos, const float* sin, Size half, const Array& y,
                          Size first) {
  for (Size i = 0; i < half; i += kLanes) {
    const Size count = half - i;
    const Floats low = load(x + i, count), high = load(x + half + i, count);
    const Floats c = load(cos + i, count), s = load(sin + i, count);
    store(y, first + i, low * c - high * s, count);
    store(y, first + half + i, high * c + low * s, count);
  }
}

inline void run_split_heads(const HeadsJob& job) {
  const Size size = job.head_dim, half = size / 2;
  const Array qkv{const_cast<float*>(job.qkv), Dtype::kFloat32};
  for_rows(job.tokens, size, job.tokens * job.kv_heads * (job.group + 2) * size,
           [&](Size token, float* room) {
             Size from = token * job.kv_heads * (job.group + 2) * size;
             const auto write_next = [&](const Norm& norm, const float* cos_sin, const Array& y, Size head) {
               if (norm.enabled) read_row(qkv, from, size, norm, room);
               const float* x = norm.enabled ? room : job.qkv + from;
               from += size;
               if (cos_sin) {
                 write_rotated(x, cos_sin + token * half, cos_sin + (job.tokens + token) * half, half, y,
                               head * size);
               } else {
                 for (Size i = 0; i < size; i += kLanes)
                   store(y, head * size + i, load(x + i, size - i), size - i);
               }
             };
             for (Size head = token * job.kv_heads; head < (token + 1) * job.kv_heads; ++head) {
               for (Size i = 0; i < job.group; ++i)
                 write_next(job.q_norm, job.cos_sin, job.q, head * job.group + i);
               write_next(job.k_norm, job.cos_sin, job.k, head);
               write_next(Norm{}, nullptr, job.v, head);
             }
           });
}

}  // namespace
}  // namespace tpullm
