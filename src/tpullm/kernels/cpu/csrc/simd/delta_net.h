// A gated delta net: its convolution, its rule and its gated norm.
//
// A CPU has no matrix unit to repay the extra arithmetic of the rule's chunked form. So a chunk of tokens
// goes a token at a time through a strip of the state's columns, which stays in the L1 cache. That also
// gives a token the same bits however its row was cut.
#pragma once

#include "norm.h"

namespace tpullm {
namespace {

constexpr int kStripVectors = 4;
constexpr Size kStrip = kStripVectors * kLanes, kDeltaChunk = 32;

// One row's work on one key head.
class DeltaTask {
 public:
  DeltaTask(const DeltaJob& job, const StateRow& row, Size head)
      : job_(job),
        row_(row),
        head_(head),
        keys_(round_up(job.key_dim, kLanes)),
        values_(round_up(job.value_dim, kStrip)),
        stride_(2 * keys_ + job.group * values_) {
    Scratch<3> scratch(Owner::kTask, {job.group * values_ * job.key_dim, kDeltaChunk * stride_, values_});
    state_ = scratch.next<float>(), chunk_ = scratch.next<float>(), normed_ = scratch.next<float>();
  }

  void run() {
    const float* source = row_.source < 0 ? nullptr : ssm_state_in(row_.source);
    for_vectors([&](float* strips, Size offset, Size count) {
      store(strips, source ? load(source + offset, count) : Floats{});
    });
    for (Size start = 0, count; start < row_.count; start += count) {
      count = least(kDeltaChunk, (start < row_.kept ? row_.kept : row_.count) - start);
      for (Size i = 0; i < count; ++i) convolve(start + i, chunk_ + i * stride_);
      for (Size member = 0; member < job_.group; ++member) delta_rule(member, start, count);
      if (start + count == row_.kept && row_.target >= 0) keep();
    }
  }

 private:
  Size index(Size offset) const { return (row_.first + offset) * job_.key_heads + head_; }
  float* ssm_state_in(Size slot) const {
    return job_.ssm_state + (slot * job_.key_heads + head_) * job_.group * job_.key_dim * job_.value_dim;
  }
  float* conv_state_in(Size slot) const {
    return job_.conv_state + (slot * job_.key_heads + head_) * (job_.width - 1) * job_.channels();
  }
  float* strip(Size member, Size column) const { return state_ + (member * values_ + column) * job_.key_dim; }

  // Before the row's own tokens come those of its conv_state. Before a sequence's start there are none.
  const float* input(Size offset) const {
    if (offset >= 0) return job_.projected + index(offset) * job_.projected_size();
    return row_.source < 0 ? nullptr
                           : conv_state_in(row_.source) + (offset + job_.width - 1) * job_.channels();
  }

  // Calls `visit(its place in the strips, its place in a slot, how many of its lanes exist)`.
  template <class Visit>
  INLINE void for_vectors(const Visit& visit) const {
    const Size key_dim = job_.key_dim, value_dim = job_.value_dim;
    for (Size member = 0; member < job_.group; ++member) {
      for (Size key = 0; key < key_dim; ++key) {
        for (Size column = 0; column < values_; column += kLanes) {
          visit(strip(member, column - column % kStrip) + key * kStrip + column % kStrip,
                (member * key_dim + key) * value_dim + least(column, value_dim), value_dim - column);
        }
      }
    }
  }

  // Gives the sum of the results' squares, and pads them with zeros.
  float convolve_part(Size offset, Size first, Size count, Size room, float* y) const {
    const float* conv_weight = job_.conv_weight + head_ * job_.width * job_.channels() + first;
    __builtin_memset(y, 0, room * sizeof(float));
    for (Size tap = 0; tap < job_.width; ++tap, conv_weight += job_.channels()) {
      const float* x = input(offset + tap - (job_.width - 1));
      for (Size i = 0; x && i < count; i += kLanes) {
        store(y + i, fused(load(conv_weight + i, count - i), load(x + first + i, count - i), load(y + i)));
      }
    }
    Floats squares{};
    for (Size i = 0; i < count; i += kLanes) {
      const Floats value = activated(load(y + i), Activation::kSilu);
      store(y + i, value);
      squares = fused(value, value, squares);
    }
    return sum_of(squares);
  }

  void convolve(Size offset, float* y) const {
    for (Size part = 0; part < 2; ++part, y += keys_) {  // the query and the key
      const float squares = convolve_part(offset, part * job_.key_dim, job_.key_dim, keys_, y);
      const float factor = 1 / __builtin_sqrtf((squares + 1e-6f) * (part ? 1 : job_.key_dim));
      for (Size i = 0; i < keys_; i += kLanes) store(y + i, load(y + i) * factor);
    }
    for (Size member = 0; member < job_.group; ++member, y += values_) {
      convolve_part(offset, 2 * job_.key_dim + member * job_.value_dim, job_.value_dim, values_, y);
    }
  }

  // The token's output takes the place of its value.
  INLINE void advance(float* state, const float* q, const float* k, float* v, float decay, float beta) const {
    const Size key_dim = job_.key_dim;
    Floats change[kStripVectors] = {}, out[kStripVectors] = {};
    for (Size key = 0; key < key_dim; ++key) {
      UNROLL for (int i = 0; i < kStripVectors; ++i) {
        change[i] = fused(splat(k[key]), load(state + key * kStrip + i * kLanes), change[i]);
      }
    }
    UNROLL for (int i = 0; i < kStripVectors; ++i) change[i] =
        (load(v + i * kLanes) - decay * change[i]) * beta;
    for (Size key = 0; key < key_dim; ++key, state += kStrip) {
      const Floats key_part = splat(k[key]), query_part = splat(q[key]);
      UNROLL for (int i = 0; i < kStripVectors; ++i) {
        const Floats value = fused(key_part, change[i], decay * load(state + i * kLanes));
        store(state + i * kLanes, value);
        out[i] = fused(query_part, value, out[i]);
      }
    }
    UNROLL for (int i = 0; i < kStripVectors; ++i) store(v + i * kLanes, out[i]);
  }

  void delta_rule(Size member, Size start, Size count) const {
    const Size value_head = head_ * job_.group + member, size = job_.value_dim,
               first = 2 * keys_ + member * values_;
    float decays[kDeltaChunk], betas[kDeltaChunk];
    for (Size i = 0; i < count; ++i) {
      const float* rates = job_.rates + index(start + i) * 2 * job_.group + member;
      const float x = rates[job_.group] + job_.rate_bias[value_head];
      const float softplus = x > 20 ? x : __builtin_log1pf(__builtin_expf(x));
      decays[i] = __builtin_expf(-__builtin_expf(job_.log_rate[value_head]) * softplus);
      betas[i] = 1 / (1 + __builtin_expf(-rates[0]));
    }
    for (Size column = 0; column < values_; column += kStrip) {
      for (Size i = 0; i < count; ++i) {
        float* token = chunk_ + i * stride_;
        advance(strip(member, column), token, token + keys_, token + first + column, decays[i], betas[i]);
      }
    }
    for (Size i = 0; i < count; ++i) {
      read_row({chunk_, Dtype::kFloat32}, i * stride_ + first, size, job_.norm, normed_);
      const float* gate = input(start + i) + job_.channels() + member * size;
      float* out = job_.out + (index(start + i) * job_.group + member) * size;
      for (Size offset = 0; offset < size; offset += kLanes) {
        store(out + offset,
              load(normed_ + offset) * activated(load(gate + offset, size - offset), Activation::kSilu),
              size - offset);
      }
    }
  }

  void keep() const {
    float *state = ssm_state_in(row_.target), *conv_state = conv_state_in(row_.target);
    for_vectors(
        [&](const float* strips, Size offset, Size count) { store(state + offset, load(strips), count); });
    const Size bytes = job_.channels() * sizeof(float);
    for (Size offset = row_.kept - (job_.width - 1); offset < row_.kept;
         ++offset, conv_state += job_.channels()) {
      const float* x = input(offset);
      x ? __builtin_memcpy(conv_state, x, bytes) : __builtin_memset(conv_state, 0, bytes);
    }
  }

  const DeltaJob& job_;
  const StateRow& row_;
  const Size head_, keys_, values_, stride_;  // the last three are padded sizes
  float *state_, *chunk_, *normed_;
};

inline void run_delta_net(const DeltaJob& job) {
  parallel(job.num_rows * job.key_heads, job.cycles,
           [&](Size task) { DeltaTask(job, job.rows[task / job.key_heads], task % job.key_heads).run(); });
}

}  // namespace
}  // namespace tpullm
