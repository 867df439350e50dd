// Mamba-2: its convolution, its scan and its gate.
//
// A key head's state is [key_dim, columns], with a column for each channel of its values. No column depends
// on another, so threads share even one key head. A decode streams its columns from slot to slot. A longer
// row goes a token at a time through one strip. Both add up a column's keys in order, and so give equal bits.
#pragma once

#include "history.h"
#include "norm.h"

namespace tpullm {
namespace {

// What a token does to one vector of columns.
struct MambaUpdate {
  Floats decay, value;

  // Returns the new entries of one key, and adds to `out` what the query reads from them.
  INLINE Floats apply(Floats entries, Floats key, Floats query, Floats& out) const {
    entries = fused(key, value, decay * entries);
    out = fused(query, entries, out);
    return entries;
  }
};

// One row's work on one key head.
class MambaTask {
 public:
  // `prepared` has this many floats for each token and head: the query, the key, the steps and the decays.
  static Size prepared_size(const MambaJob& job) { return 2 * (job.key_dim + job.group); }

  MambaTask(const MambaJob& job, const StateRow& row, Size head, float* prepared)
      : job_(job),
        row_(row),
        history_(job, row, head),
        first_member_(head * job.group),
        prepared_(prepared) {}

  // Computes all that comes before the scan. The token's values wait in the place of its output.
  void prepare(Size offset) const {
    const Size keys = 2 * job_.key_dim, group = job_.group;
    float* convolved = Scratch<1>(Owner::kTask, {round_up(most(keys, columns()), kLanes)}).next<float>();
    const auto convolve = [&](Size first, Size count, float* y) {
      history_.convolve(offset, first, count, convolved);
      for (Size i = 0; i < count; i += kLanes) {
        store(y + i, activated(load(convolved + i), Activation::kSilu), count - i);
      }
    };
    const Token token = token_at(offset);
    convolve(0, keys, token.query);
    convolve(keys, columns(), history_.out(offset));
    const float* steps = gates_of(offset) + columns();
    for (Size i = 0; i < group; i += kLanes) {
      const auto own = [&](const float* by_head) { return load(by_head + first_member_ + i, group - i); };
      const Floats free_step = softplus(load(steps + i, group - i) + own(job_.step_bias));
      const Floats step = smaller(splat(job_.largest_step), larger(splat(job_.least_step), free_step));
      store(token.steps + i, step, group - i);
      store(token.decays + i, exponential(-exponential(own(job_.log_rate)) * step), group - i);
    }
  }

  // Takes a decode through the columns from `first`, which begins a strip, up to `stop`.
  void stream(Size first, Size stop) const {
    const Size vectors = divide_up(stop - first, kLanes);
    Scratch<2> scratch(Owner::kTask, {2 * vectors * kLanes, vectors * kLanes});
    MambaUpdate* updates = scratch.next<MambaUpdate>();
    Floats* out = scratch.next<Floats>();
    for (Size i = 0; i < vectors; ++i) updates[i] = update_at(0, first + i * kLanes), out[i] = Floats{};
    Size key = 0;
    for (; key + kKeysAtOnce <= job_.key_dim; key += kKeysAtOnce) {
      stream_keys<kKeysAtOnce>(key, first, stop - first, updates, out);
    }
    for (; key < job_.key_dim; ++key) stream_keys<1>(key, first, stop - first, updates, out);
    for (Size i = 0; i < vectors; ++i) finish(0, first + i * kLanes, out[i]);
    if (first == 0) history_.keep_inputs(0, job_.channels);
  }

  // Takes all the row's tokens through the strip that begins at the column `first`.
  void scan(Size first) const {
    float* strip = Scratch<1>(Owner::kTask, {job_.key_dim * kStrip}).next<float>();
    const auto for_vectors = [&](const auto& visit) {
      for (Size key = 0; key < job_.key_dim; ++key) {
        for (Size column = first; column < first + kStrip; column += kLanes) {
          visit(strip + key * kStrip + column - first, key * columns() + least(column, columns()),
                columns() - column);
        }
      }
    };
    const float* source = history_.ssm_state_in(row_.source);
    float* target = history_.ssm_state_in(row_.target);
    for_vectors(
        [&](float* own, Size i, Size count) { store(own, source ? load(source + i, count) : Floats{}); });
    for (Size offset = 0; offset < row_.count; ++offset) {
      advance(strip, offset, first);
      if (!target || offset + 1 != row_.kept) continue;
      for_vectors([&](const float* own, Size i, Size count) { store(target + i, load(own), count); });
    }
    if (first == 0) history_.keep_inputs(0, job_.channels);
  }

 private:
  static constexpr int kKeysAtOnce = 4;  // several streams of memory arrive faster than one

  struct Token {
    float *query, *key, *steps, *decays;
  };

  Size columns() const { return job_.out_size; }
  const float* gates_of(Size offset) const { return history_.projected(offset) + job_.channels; }
  Token token_at(Size offset) const {
    float *query = prepared_ + history_.index(offset) * prepared_size(job_),
          *steps = query + 2 * job_.key_dim;
    return {query, query + job_.key_dim, steps, steps + job_.group};
  }

  // Gives each lane the entry of the value head that its column belongs to.
  INLINE Floats by_column(const float* by_head, Size column) const {
    const Size member = column / job_.value_dim;
    if (column + kLanes <= (member + 1) * job_.value_dim) return splat(by_head[member]);
    float lanes[kLanes] = {};
    for (Size i = 0; i < least(kLanes, columns() - column); ++i)
      lanes[i] = by_head[(column + i) / job_.value_dim];
    return load(lanes);
  }

  INLINE MambaUpdate update_at(Size offset, Size column) const {
    if (column >= columns()) return {Floats{}, Floats{}};
    const Token token = token_at(offset);
    const Floats x = load(history_.out(offset) + column, columns() - column);
    return {by_column(token.decays, column), x * by_column(token.steps, column)};
  }

  // Adds the token's own values to what it read from the state, and applies the gates.
  INLINE void finish(Size offset, Size column, Floats read) const {
    if (column >= columns()) return;
    const Size count = columns() - column;
    float* out = history_.out(offset) + column;
    const Floats y = fused(by_column(job_.skip + first_member_, column), load(out, count), read);
    store(out, y * activated(load(gates_of(offset) + column, count), Activation::kSilu), count);
  }

  template <int kCount>
  void stream_keys(Size key, Size first, Size count, const MambaUpdate* updates, Floats* out) const {
    const Size stride = columns();
    const float* source = history_.ssm_state_in(row_.source) + key * stride + first;
    float* target = history_.ssm_state_in(row_.target) + key * stride + first;
    const Token token = token_at(0);
    Floats keys[kCount], queries[kCount];
    UNROLL for (int j = 0; j < kCount; ++j) {
      keys[j] = splat(token.key[key + j]), queries[j] = splat(token.query[key + j]);
    }
    const auto take_vector = [&](Size i, Size lanes) __attribute__((always_inline)) {
      const MambaUpdate update = updates[i];
      Floats read = out[i];
      UNROLL for (int j = 0; j < kCount; ++j) {
        const Size offset = j * stride + i * kLanes;
        // The hardware does not see the next keys' runs coming.
        __builtin_prefetch(source + offset + kCount * stride, 0, 2);
        __builtin_prefetch(target + offset + kCount * stride, 0, 2);
        store(target + offset, update.apply(load(source + offset, lanes), keys[j], queries[j], read), lanes);
      }
      out[i] = read;
    };
    for (Size i = 0; i < count / kLanes; ++i) take_vector(i, kLanes);
    if (count % kLanes) take_vector(count / kLanes, count % kLanes);
  }

  void advance(float* strip, Size offset, Size first) const {
    MambaUpdate updates[kStripVectors];
    Floats out[kStripVectors] = {};
    UNROLL for (int i = 0; i < kStripVectors; ++i) {
      updates[i] = update_at(offset, first + i * kLanes);
      // Tokens lie far apart, so the hardware does not see them coming.
      __builtin_prefetch(history_.out(offset + 1) + first + i * kLanes, 1);
      __builtin_prefetch(gates_of(offset + 1) + first + i * kLanes);
    }
    const Token token = token_at(offset);
    for (Size key = 0, key_dim = job_.key_dim; key < key_dim; ++key, strip += kStrip) {
      const Floats key_part = splat(token.key[key]), query_part = splat(token.query[key]);
      UNROLL for (int i = 0; i < kStripVectors; ++i) {
        store(strip + i * kLanes, updates[i].apply(load(strip + i * kLanes), key_part, query_part, out[i]));
      }
    }
    UNROLL for (int i = 0; i < kStripVectors; ++i) finish(offset, first + i * kLanes, out[i]);
  }

  const MambaJob& job_;
  const StateRow& row_;
  const History history_;
  const Size first_member_;
  float* const prepared_;
};

inline void run_mamba(const MambaJob& job) {
  const Size heads = job.heads, blocks = divide_up(job.tokens, kRowsInATask);
  float* prepared =
      Scratch<1>(Owner::kJob, {job.tokens * heads * MambaTask::prepared_size(job)}).next<float>();
  parallel(blocks * heads, job.live_tokens * heads * job.channels * 2, [&](Size task) {
    const Size start = task / heads * kRowsInATask;
    for (const StateRow* row = job.rows; row < job.rows + job.num_rows; ++row) {
      const Size stop = least(start + kRowsInATask, row->first + row->count);
      for (Size token = most(start, row->first); token < stop; ++token) {
        MambaTask(job, *row, task % heads, prepared).prepare(token - row->first);
      }
    }
  });

  const auto task_of = [&](Size state) {
    return MambaTask(job, job.rows[state / heads], state % heads, prepared);
  };
  const Size strips = divide_up(job.out_size, kStrip), streamed = job.num_decodes * heads;
  const Size scanned = job.num_rows * heads - streamed, cycles = heads * job.ssm_size / 4;
  parallel(scanned * strips, (job.live_tokens - job.num_decodes) * cycles,
           [&](Size task) { task_of(streamed + task / strips).scan(task % strips * kStrip); });
  // Long runs stream fastest, so a decode is cut only as far as the threads need.
  const Size pieces = least(strips, divide_up(num_threads(), most(streamed, 1)));
  parallel(streamed * pieces, job.num_decodes * cycles, [&](Size task) {
    const auto edge = [&](Size piece) { return least(strips * piece / pieces * kStrip, job.out_size); };
    task_of(task / pieces).stream(edge(task % pieces), edge(task % pieces + 1));
  });
}

}  // namespace
}  // namespace tpullm
