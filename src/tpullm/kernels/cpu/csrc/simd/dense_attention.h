// Attention over a tree of texts, and its gradient. Scores exist for one block of queries at a time.
#pragma once

#include "dense_product.h"

namespace tpullm {
namespace {

constexpr Size kQueriesInABlock = 96;

INLINE Ints load_ints(const std::int32_t* address) {
  return Ints(load_words(reinterpret_cast<const Word*>(address)));
}

// Some neighbouring tokens' queries for one KV head, and the keys that any of them sees.
class QueryBlock {
 public:
  QueryBlock(const DenseAttentionJob& job, Size row, Size head, Size lane)
      : job_(job), row_(row), head_(head), lane_(lane) {}

  void run(Range tokens) {
    choose(tokens);
    const Size m = queries_.size(), n = keys_.size(), width = round_up(n, kLanes);
    Scratch<4> scratch(Owner::kTask, {kBlockRoom, m * width, job_.out_gradient ? m * width : 0, width});
    float *const room = scratch.next<float>(), *const weights = scratch.next<float>();
    float *const slopes = scratch.next<float>(), *const cap_slopes = scratch.next<float>();
    const auto by_query = [&](const float* data, Size size) { return View::of(data, size, queries_.data()); };
    const auto by_key = [&](const float* data, Size size) { return View::of(data, size, keys_.data()); };
    const Size key_dim = job_.head_dim, value_dim = job_.value_dim;
    const View q = by_query(job_.q, key_dim), k = by_key(job_.k, key_dim), v = by_key(job_.v, value_dim);
    const View pattern = View::of(weights, width), score_gradient = View::of(slopes, width);

    multiply_alone({q, k.flipped(), pattern, m, n, key_dim}, room);
    if (!job_.out_gradient) {
      for (Size i = 0; i < m; ++i) softmax(tokens, i, weights + i * width, cap_slopes);
      return multiply_alone({pattern, v, by_query(job_.out, value_dim), m, value_dim, n}, room);
    }

    const View out_gradient = by_query(job_.out_gradient, value_dim);
    multiply_alone({out_gradient, v.flipped(), score_gradient, m, n, value_dim}, room);
    for (Size i = 0; i < m; ++i) {
      const float sink = softmax(tokens, i, weights + i * width, cap_slopes);
      const float mean = through_softmax(weights + i * width, cap_slopes, slopes + i * width);
      if (job_.sinks)
        job_.sinks_gradient[(lane_ * job_.batch + row_) * job_.heads() + head_of(i)] -= sink * mean;
    }
    const Size own = lane_ * job_.batch * job_.length * job_.kv_heads;
    const View k_gradient = by_key(job_.k_gradient + own * key_dim, key_dim);
    const View v_gradient = by_key(job_.v_gradient + own * value_dim, value_dim);
    multiply_alone({score_gradient, k, by_query(job_.q_gradient, key_dim), m, key_dim, n}, room);
    multiply_alone({score_gradient.flipped(), q, k_gradient, n, key_dim, m, k_gradient}, room);
    multiply_alone({pattern.flipped(), out_gradient, v_gradient, n, value_dim, m, v_gradient}, room);
  }

 private:
  Size head_of(Size query) const { return head_ * job_.group + query % job_.group; }

  void choose(Range tokens) {
    const Size start = row_ * job_.length;
    Size last = -1, first_position = kLargest;
    queries_.clear(), keys_.clear(), columns_.clear(), ends_.clear(), positions_.clear();
    for (Size token = start + tokens.first; token < start + tokens.first + tokens.count; ++token) {
      last = most(last, job_.last_visible[token]);
      first_position = least(first_position, job_.first_visible[token]);
      for (Size member = 0; member < job_.group; ++member)
        queries_.push_back(token * job_.heads() + head_of(member));
    }
    for (Size column = 0; column <= last; ++column) {
      const Size token = start + column;
      if (job_.ends[token] <= tokens.first || job_.positions[token] < first_position) continue;
      keys_.push_back(token * job_.kv_heads + head_);
      columns_.push_back(column), ends_.push_back(job_.ends[token]),
          positions_.push_back(job_.positions[token]);
    }
    // No query sees the padding, which ends at 0.
    for (auto* values : {&columns_, &ends_, &positions_}) values->resize(round_up(keys_.size(), kLanes));
  }

  // Turns a query's products into its weights, and returns the sink's. `cap_slopes` get the slope of scaling.
  float softmax(Range tokens, Size query, float* scores, float* cap_slopes) const {
    const std::int32_t column = tokens.first + query / job_.group;
    const std::int32_t last = job_.last_visible[row_ * job_.length + column];
    const std::int32_t first_position = job_.first_visible[row_ * job_.length + column];
    const float sink = job_.sinks ? job_.sinks[head_of(query)] : -kInfinity;
    const Size n = keys_.size();
    Floats peaks = splat(sink), totals{};
    for (Size i = 0; i < n; i += kLanes) {
      Floats score = load(scores + i, n - i) * job_.scale, slope = splat(job_.scale);
      if (job_.soft_cap) {
        const Floats bounded = hyperbolic_tangent(score / job_.soft_cap);
        score = job_.soft_cap * bounded, slope *= 1 - bounded * bounded;
      }
      const Ints visible = (load_ints(&columns_[i]) <= last) & (load_ints(&ends_[i]) > column) &
                           (load_ints(&positions_[i]) >= first_position);
      score = visible ? score : splat(-kInfinity);
      store(scores + i, score), store(cap_slopes + i, slope);
      peaks = larger(peaks, score);
    }
    const float peak = max_of(peaks) == -kInfinity ? 0 : max_of(peaks);  // padding may see nothing
    for (Size i = 0; i < n; i += kLanes) {
      const Floats weight = exponential(load(scores + i) - peak);
      store(scores + i, weight), totals += weight;
    }
    const float of_sink = exponential(splat(sink - peak))[0], total = sum_of(totals) + of_sink;
    const float factor = total == 0 ? 0 : 1 / total;
    for (Size i = 0; i < n; i += kLanes) store(scores + i, load(scores + i) * factor);
    return of_sink * factor;
  }

  // Turns the gradient of a query's weights into that of its products. Returns its mean under the weights.
  float through_softmax(const float* weights, const float* cap_slopes, float* slopes) const {
    const Size n = keys_.size();
    Floats sums{};
    for (Size i = 0; i < n; i += kLanes) sums = fused(load(weights + i), load(slopes + i, n - i), sums);
    const float mean = sum_of(sums);
    for (Size i = 0; i < n; i += kLanes)
      store(slopes + i, load(weights + i) * (load(slopes + i, n - i) - mean) * load(cap_slopes + i));
    return mean;
  }

  const DenseAttentionJob& job_;
  const Size row_, head_, lane_;
  std::vector<Size> queries_, keys_;  // as rows of q and of k
  std::vector<std::int32_t> columns_, ends_, positions_;
};

void run_dense_attention(const DenseAttentionJob& job) {
  const Size tokens = most(1, kQueriesInABlock / job.group);
  const Size cycles = job.batch * job.heads() * job.length * job.length * job.head_dim / kLanes;
  parallel(job.batch * job.kv_heads * job.lanes, cycles, [&](Size task) {
    const Size lane = task % job.lanes;
    QueryBlock block(job, task / job.lanes / job.kv_heads, task / job.lanes % job.kv_heads, lane);
    for (Size first = lane * tokens; first < job.length; first += job.lanes * tokens)
      block.run({first, least(tokens, job.length - first)});
  });
}

}  // namespace
}  // namespace tpullm
