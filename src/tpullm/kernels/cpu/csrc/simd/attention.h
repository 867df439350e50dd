// A team's attention over one KV head, a tile of keys at a time, with a running softmax in powers of two.
//
// A tile is taken once for all the queries that read the same pages. Tiles lie at fixed positions, and a key
// that a query does not see adds an exact zero to its sums.
#pragma once

#include "pages.h"

namespace tpullm {
namespace {

constexpr float kFloor = -1e30f;  // the peak of no scores; -inf would make NaN
// A row's sums are only rescaled for a score that passes its peak by this much, which soon becomes rare.
constexpr float kHeadroom = 8;
constexpr int kKeyVectors = kKeys / kLanes;

template <class Math, class Stored>
class Team {
 public:
  Team(const AttentionJob& job, Size head, Size team)
      : job_(job),
        head_(head),
        queries_(job.queries + job.teams[team]),
        count_(job.teams[team + 1] - job.teams[team]),
        rows_(count_ * job.group),
        at_once_(most(1, 2 * kTileRows / job.group)),
        most_rows_(at_once_ * job.group),
        key_width_(round_up(job.head_dim, kPanel)),
        width_(round_up(job.value_dim, kPanel)),
        steps_(round_up(divide_up(job.head_dim, Math::kInputs), kUnroll)) {
    Scratch<7> memory(Owner::kTask,
                      {round_up(key_width_, kKeys) * rows_, most_rows_ * kKeys, (key_width_ + width_) * kKeys,
                       most_rows_ * kKeys, rows_ * width_, rows_ * kLanes, rows_});
    q_ = memory.next<Word>(), weights_ = memory.next<Word>(), stage_ = memory.next<Word>();
    scores_ = memory.next<float>(), mixed_ = memory.next<float>();
    totals_ = memory.next<float>(), peaks_ = memory.next<float>();
  }

  void run() {
    Size first = kLargest, stop = 0;
    for (Size i = 0; i < count_; ++i) {
      begin(i);
      first = least(first, queries_[i].first_key), stop = most(stop, queries_[i].stop_key);
    }
    for (Size tile = first / kKeys * kKeys; tile < stop; tile += kKeys) {
      for (Readers readers = readers_from(0, tile), next; readers.count; readers = next) {
        next = readers_from(readers.index + readers.count, tile);
        fold(readers, next.count ? next : readers_from(0, tile + kKeys));
      }
    }
    for (Size i = 0; i < count_; ++i) end(i);
  }

 private:
  // Neighbouring queries that read the same pages for a tile.
  struct Readers : Stretch {
    Size index, count;
  };

  Readers readers_from(Size index, Size tile) const {
    const auto sees = [&](Size i) {
      return queries_[i].first_key < tile + kKeys && queries_[i].stop_key > tile;
    };
    while (index < count_ && !sees(index)) ++index;
    if (index == count_) return {};
    Readers readers{{queries_[index].sequence->blocks, tile, kLargest, 0}, index, 0};
    for (const Sequence* last = queries_[index].sequence; index < count_ && sees(index); ++index) {
      const Query& query = queries_[index];
      if (query.sequence != last && !share_keys(*last, *query.sequence, tile, job_.block_size)) break;
      last = query.sequence, ++readers.count;
      readers.first = least(readers.first, most(query.first_key, tile));
      readers.stop = most(readers.stop, least(query.stop_key, tile + kKeys));
    }
    return readers;
  }

  // The row of one of a query's heads, in q and in out.
  Size place(Size query, Size member) const {
    return (queries_[query].token * job_.kv_heads + head_) * job_.group + member;
  }

  // Queries are laid out as [chunks, rows, kKeys], like the values' weights, so that one product serves both.
  Word* q_at(Size step, Size row) const { return q_ + step * rows_ + row * kKeys; }

  // Scores and mixed values are laid out as [panels, rows, kPanel].
  INLINE Size in_panels(Size row, std::size_t column, Size rows) const {
    return column / kPanel * kPanel * rows + row * kPanel + column % kPanel;
  }

  void begin(Size query) {
    constexpr Size kInAChunk = kKeys * Math::kInputs;
    for (Size member = 0, row = query * job_.group; member < job_.group; ++member, ++row) {
      for (Size i = 0; i < key_width_; i += kLanes) {
        const Floats x = load(job_.q, place(query, member) * job_.head_dim + i, job_.head_dim - i);
        store_inputs<Math>(q_at(i / kInAChunk * kKeys, row), i % kInAChunk, x);
      }
      for (Size i = 0; i < width_; i += kLanes) store(mixed_ + in_panels(row, i, rows_), Floats{});
      const float sink = job_.sinks ? job_.sinks[head_ * job_.group + member] * kLog2E : kFloor;
      peaks_[row] = sink < kFloor ? kFloor : sink;
      store(totals_ + row * kLanes, Floats{job_.sinks ? 1.f : 0.f});
    }
  }

  void end(Size query) {
    for (Size member = 0, row = query * job_.group; member < job_.group; ++member, ++row) {
      const float factor = job_.v_scale / sum_of(load(totals_ + row * kLanes));
      for (Size i = 0; i < job_.value_dim; i += kLanes) {
        store(job_.out, place(query, member) * job_.value_dim + i,
              load(mixed_ + in_panels(row, i, rows_)) * factor, job_.value_dim - i);
      }
    }
  }

  void fold(const Readers& readers, const Readers& next) {
    const Pages<Math, Stored> pages(job_, head_, readers, steps_, stage_);
    Prefetcher prefetcher;
    Size wanted = next.first;
    const auto product = [&](const Tile& tile, Size rows, const auto& panel) {
      if (wanted < next.stop) {  // each product asks for one of the next pages
        const unsigned block = unsigned(wanted) / unsigned(job_.block_size);
        prefetcher = Prefetcher(job_.page(head_, next.blocks[block]), job_.page_bytes(),
                                iterations_of(rows, tile.steps));
        wanted = (block + 1) * job_.block_size;
      }
      multiply<Math>(tile, rows, panel, prefetcher);
    };

    // A few queries at a time, so that their scores stay in the L1 cache beside the pages.
    for (Size first = readers.index, end = first + readers.count; first < end; first += at_once_) {
      const Size stop = least(first + at_once_, end), row = first * job_.group,
                 rows = (stop - first) * job_.group;
      for (Size key = (readers.first - readers.tile) / kPanel * kPanel; key < readers.stop - readers.tile;
           key += kPanel) {
        for (Size step = 0; step < steps_; step += kKeys) {
          const Tile tile{q_at(step, row), least(kKeys, steps_ - step), scores_ + key * most_rows_,
                          step == 0};
          product(tile, rows, pages.keys(key, step));
        }
      }
      for (Size i = first, local_row = 0; i < stop; ++i) {
        const Size first_key = most(queries_[i].first_key - readers.tile, 0);
        const Size stop_key = least(queries_[i].stop_key - readers.tile, kKeys);
        for (Size member = 0; member < job_.group; ++member, ++local_row)
          weigh(local_row, row + local_row, first_key, stop_key);
      }
      for (Size i = 0; i < width_; i += kPanel) {
        product({weights_, pages.value_steps(), mixed_ + in_panels(row, i, rows_), false}, rows,
                pages.values(i));
      }
    }
  }

  // Turns the scores of a row, the `local_row`-th of those at hand, into the weights of the values. It sees
  // the keys from `first` to `stop`.
  INLINE void weigh(Size local_row, Size row, int first, int stop) {
    Floats scores[kKeyVectors];
    UNROLL for (int v = 0; v < kKeyVectors; ++v) scores[v] =
        load(scores_ + in_panels(local_row, v * kLanes, most_rows_));
    if (job_.soft_cap) {
      UNROLL for (Floats& score : scores) score = capped(score * (job_.scale / job_.soft_cap));
    }
    const float factor = (job_.soft_cap ? job_.soft_cap : job_.scale) * kLog2E;
    UNROLL for (Floats& score : scores) score *= factor;
    if (first > 0 || stop < kKeys) {
      UNROLL for (int v = 0; v < kKeyVectors; ++v) {
        const Ints keys = lane_numbers() + v * kLanes;
        scores[v] = ((keys >= first) & (keys < stop)) ? scores[v] : splat(-kInfinity);
      }
    }
    Floats highest = scores[0], total = load(totals_ + row * kLanes);
    UNROLL for (int v = 1; v < kKeyVectors; ++v) highest = larger(highest, scores[v]);
    float peak = peaks_[row];
    if (any_of(highest > peak + kHeadroom)) {
      peaks_[row] = max_of(highest);
      const Floats shrink = power_of_two(splat(peak - peaks_[row]));
      for (Size i = 0; i < width_; i += kLanes) {
        float* mixed = mixed_ + in_panels(row, i, rows_);
        store(mixed, load(mixed) * shrink);
      }
      peak = peaks_[row], total *= shrink;
    }
    Word* const to = weights_ + local_row * kKeys;
    UNROLL for (int v = 0; v < kKeyVectors; ++v) {
      const Floats weights = power_of_two(scores[v] - peak);
      store_inputs<Math>(to, v * kLanes, weights);
      total += weights;
    }
    store(totals_ + row * kLanes, total);
  }

  static __attribute__((noinline)) Floats capped(Floats x) { return hyperbolic_tangent(x); }

  const AttentionJob& job_;
  const Size head_;
  const Query* const queries_;
  const Size count_, rows_, at_once_, most_rows_, key_width_, width_, steps_;
  Word *q_, *weights_, *stage_;
  float *scores_, *mixed_, *totals_, *peaks_;
};

template <class Math, class Stored>
void run_teams(const AttentionJob& job) {
  // Later teams tend to have more keys. Taking them first leaves small tasks for the end.
  parallel(job.kv_heads * job.num_teams, job.cycles, [&](Size task) {
    Team<Math, Stored>(job, task / job.num_teams, job.num_teams - 1 - task % job.num_teams).run();
  });
}

template <class Math>
void run_attention(const AttentionJob& job) {
  if (job.cache.dtype == Dtype::kUint16) return run_teams<Math, Bfloat>(job);
  if (job.cache.dtype == Dtype::kUint8) return run_teams<Math, Fp8>(job);
  if constexpr (Math::kInputs == 1) run_teams<Math, float>(job);
}

}  // namespace
}  // namespace tpullm
