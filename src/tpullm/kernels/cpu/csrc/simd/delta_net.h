// A gated delta net, Qwen's or Kimi's: its convolution, its rule and its gated norm.
//
// A CPU has no matrix unit to repay the extra arithmetic of the rule's chunked form. So a chunk of tokens
// goes a token at a time through a strip of the state's columns, which stays in the L1 cache. That also
// gives a token the same bits however its row was cut.
#pragma once

#include "history.h"
#include "norm.h"

namespace tpullm {
namespace {

constexpr Size kDeltaChunk = 32;

// One row's work on one key head.
template <bool kIsKda>
class DeltaTask {
 public:
  DeltaTask(const DeltaJob& job, const StateRow& row, Size head)
      : job_(job),
        row_(row),
        history_(job, row, head),
        head_(head),
        keys_(round_up(job.key_dim, kLanes)),
        values_(round_up(job.value_dim, kStrip)),
        first_rate_(2 * keys_ + job.group * values_),
        stride_(first_rate_ + round_up(job.group, kLanes) + round_up(job.decays() * job.group, kLanes)) {
    const Size decays = job.decays() * job.group;
    Scratch<4> scratch(Owner::kTask,
                       {job.group * values_ * job.key_dim, kDeltaChunk * stride_, values_, decays});
    state_ = scratch.next<float>(), chunk_ = scratch.next<float>(), normed_ = scratch.next<float>();
    speeds_ = scratch.next<float>();
    for (Size member = 0; member < job.group; ++member) {
      const float speed = __builtin_expf(job.log_rate[head * job.group + member]);
      for (Size i = member; i < decays; i += job.group) speeds_[i] = speed;
    }
  }

  void run() {
    const float* source = history_.ssm_state_in(row_.source);
    for_vectors([&](float* strips, Size offset, Size count) {
      store(strips, source ? load(source + offset, count) : Floats{});
    });
    for (Size start = 0, count; start < row_.count; start += count) {
      count = least(kDeltaChunk, (start < row_.kept ? row_.kept : row_.count) - start);
      for (Size i = 0; i < count; ++i) {
        convolve(start + i, chunk_ + i * stride_);
        activate_rates(start + i, chunk_ + i * stride_);
      }
      for (Size member = 0; member < job_.group; ++member) delta_rule(member, start, count);
      if (start + count == row_.kept && row_.target >= 0) keep();
    }
  }

 private:
  float* strip(Size member, Size column) const { return state_ + (member * values_ + column) * job_.key_dim; }
  float* betas_in(float* token) const { return token + first_rate_; }
  float* decays_in(float* token) const { return betas_in(token) + round_up(job_.group, kLanes); }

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
    __builtin_memset(y, 0, room * sizeof(float));
    history_.convolve(offset, first, count, y);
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

  void activate_rates(Size offset, float* token) const {
    const Size group = job_.group, count = job_.decays() * group;
    const float *rates = job_.rates + history_.index(offset) * (group + count),
                *bias = job_.rate_bias + head_ * count;
    for (Size i = 0; i < group; i += kLanes) store(betas_in(token) + i, sigmoid(load(rates + i, group - i)));
    for (Size i = 0; i < count; i += kLanes) {
      const Floats forgetting = softplus(load(rates + group + i, count - i) + load(bias + i, count - i));
      store(decays_in(token) + i, exponential(-load(speeds_ + i, count - i) * forgetting));
    }
  }

  // The token's output takes the place of its value.
  INLINE void advance(float* token, Size member, Size column) const {
    const Size key_dim = job_.key_dim, group = job_.group;
    const float *q = token, *k = token + keys_, *decays = decays_in(token) + member;
    const float beta = betas_in(token)[member], shared_decay = kIsKda ? 1 : decays[0];
    float *state = strip(member, column), *v = token + 2 * keys_ + member * values_ + column;
    Floats change[kStripVectors] = {}, out[kStripVectors] = {};
    for (Size key = 0; key < key_dim; ++key) {
      const Floats key_part = splat(kIsKda ? k[key] * decays[key * group] : k[key]);
      UNROLL for (int i = 0; i < kStripVectors; ++i) {
        change[i] = fused(key_part, load(state + key * kStrip + i * kLanes), change[i]);
      }
    }
    UNROLL for (int i = 0; i < kStripVectors; ++i) {
      change[i] = (load(v + i * kLanes) - shared_decay * change[i]) * beta;
    }
    for (Size key = 0; key < key_dim; ++key, state += kStrip) {
      const Floats key_part = splat(k[key]), query_part = splat(q[key]);
      const float decay = kIsKda ? decays[key * group] : shared_decay;
      UNROLL for (int i = 0; i < kStripVectors; ++i) {
        const Floats value = fused(key_part, change[i], decay * load(state + i * kLanes));
        store(state + i * kLanes, value);
        out[i] = fused(query_part, value, out[i]);
      }
    }
    UNROLL for (int i = 0; i < kStripVectors; ++i) store(v + i * kLanes, out[i]);
  }

  void delta_rule(Size member, Size start, Size count) const {
    const Size size = job_.value_dim, first = 2 * keys_ + member * values_;
    for (Size column = 0; column < values_; column += kStrip) {
      for (Size i = 0; i < count; ++i) advance(chunk_ + i * stride_, member, column);
    }
    for (Size i = 0; i < count; ++i) {
      read_row({chunk_, Dtype::kFloat32}, i * stride_ + first, size, job_.norm, normed_);
      const float* gates = history_.projected(start + i) + job_.channels + member * size;
      float* out = history_.out(start + i) + member * size;
      for (Size offset = 0; offset < size; offset += kLanes) {
        const Floats gate = load(gates + offset, size - offset);
        const Floats share = kIsKda ? sigmoid(gate) : activated(gate, Activation::kSilu);
        store(out + offset, load(normed_ + offset) * share, size - offset);
      }
    }
  }

  void keep() const {
    float* state = history_.ssm_state_in(row_.target);
    for_vectors(
        [&](const float* strips, Size offset, Size count) { store(state + offset, load(strips), count); });
    history_.keep_inputs(0, job_.channels);
  }

  const DeltaJob& job_;
  const StateRow& row_;
  const History history_;
  const Size head_, keys_, values_;  // the last two are padded sizes
  const Size first_rate_, stride_;   // a token of the chunk is its query, key, values, betas and decays
  float *state_, *chunk_, *normed_, *speeds_;
};

inline void run_delta_net(const DeltaJob& job) {
  parallel(job.num_rows * job.heads, job.live_tokens * job.heads * job.ssm_size / 4, [&](Size task) {
    const StateRow& row = job.rows[task / job.heads];
    const Size head = task % job.heads;
    job.is_kda ? DeltaTask<true>(job, row, head).run() : DeltaTask<false>(job, row, head).run();
  });
}

}  // namespace
}  // namespace tpullm
