// What the recurrent layers share: a row's convolution, and its slots.
#pragma once

#include "vectors.h"

namespace tpullm {
namespace {

// A strip of a state's columns stays in the L1 cache while tokens go through it.
constexpr int kStripVectors = 4;
constexpr Size kStrip = kStripVectors * kLanes;

// One row's tokens and states, in one head. An `offset` counts from the row's first token.
class History {
 public:
  History(const RecurrentJob& job, const StateRow& row, Size head) : job_(job), row_(row), head_(head) {}

  // A token's place in an array of [tokens, heads, ...].
  Size index(Size offset) const { return (row_.first + offset) * job_.heads + head_; }
  const float* projected(Size offset) const { return job_.projected + index(offset) * job_.projected_size; }
  float* out(Size offset) const { return job_.out + index(offset) * job_.out_size; }
  float* ssm_state_in(Size slot) const {
    return slot < 0 ? nullptr : job_.ssm_state + (slot * job_.heads + head_) * job_.ssm_size;
  }

  // Convolves `count` channels from `first` on. The last vector of `y` ends in zeros.
  void convolve(Size offset, Size first, Size count, float* y) const {
    const float* bias = job_.conv_bias ? job_.conv_bias + head_ * job_.channels + first : nullptr;
    for (Size i = 0; i < count; i += kLanes) store(y + i, bias ? load(bias + i, count - i) : Floats{});
    for (Size tap = 0; tap < job_.width; ++tap) {
      const float* weight = job_.conv_weight + head_ * job_.head_stride + tap * job_.tap_stride + first;
      for_inputs(offset + tap - (job_.width - 1), first, count,
                 [&](Size i, Floats x) { store(y + i, fused(load(weight + i, count - i), x, load(y + i))); });
    }
  }

  // Writes these channels' latest kept inputs to the row's target. That may be its source.
  void keep_inputs(Size first, Size count) const {
    for (Size tap = 0; row_.target >= 0 && tap < job_.width - 1; ++tap) {
      float* y = conv_state_in(row_.target) + tap * job_.channels + first;
      for_inputs(row_.kept + tap - (job_.width - 1), first, count,
                 [&](Size i, Floats x) { store(y + i, x, count - i); });
    }
  }

 private:
  float* conv_state_in(Size slot) const {
    return job_.conv_state + (slot * job_.heads + head_) * (job_.width - 1) * job_.channels;
  }

  // Before the row's own tokens come those of its conv_state. Before a sequence's start there are zeros.
  template <class Visit>
  INLINE void for_inputs(Size offset, Size first, Size count, const Visit& visit) const {
    const float *x = nullptr, *gates = nullptr;
    if (offset >= 0) {
      x = projected(offset) + job_.first_input + first;
      if (job_.gates_inputs) gates = projected(offset) + first;
    } else if (row_.source >= 0) {
      x = conv_state_in(row_.source) + (offset + job_.width - 1) * job_.channels + first;
    }
    for (Size i = 0; i < count; i += kLanes) {
      const Floats value = x ? load(x + i, count - i) : Floats{};
      visit(i, gates ? value * load(gates + i, count - i) : value);
    }
  }

  const RecurrentJob& job_;
  const StateRow& row_;
  const Size head_;
};

}  // namespace
}  // namespace tpullm
