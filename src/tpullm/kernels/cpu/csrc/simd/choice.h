// Choosing and scoring tokens, by the method and with the noise of kernels/xla/sampling_ops.py.
#pragma once

#include <algorithm>

#include "vectors.h"

namespace tpullm {
namespace {

using Int = std::int32_t;

constexpr Int kNoToken = -1;
constexpr Size kBucket = 256;  // a draw picks a bucket of ids, and then an id in it

// One row of logits, which read as -inf past their end.
struct Row {
  const float* values;
  Size size;

  INLINE Floats at(Size i) const {
    if (i + kLanes <= size) return load(values + i);
    return lane_numbers() < int(size - i) ? load(values + i, size - i) : splat(-kInfinity);
  }

  float peak() const {
    Floats even = splat(-kInfinity), odd = even;
    for (Size i = 0; i < size; i += 2 * kLanes) even = larger(even, at(i)), odd = larger(odd, at(i + kLanes));
    return max_of(larger(even, odd));
  }

  Int first_equal(float value) const {
    for (Size i = 0; value > -kInfinity && i < size; i += kLanes) {
      if (!any_of(at(i) == value)) continue;
      while (values[i] != value) ++i;
      return i;
    }
    return kNoToken;
  }

  // The sum of `term(i, logits)` over the vectors from `first` to `stop`.
  template <class Term>
  INLINE float sum(Size first, Size stop, const Term& term) const {
    Floats even{}, odd{};
    for (Size i = first; i < stop; i += 2 * kLanes)
      even += term(i, at(i)), odd += term(i + kLanes, at(i + kLanes));
    return sum_of(even + odd);
  }
};

// Calls `visit(index, row)` with the logits of the tokens that can be chosen.
template <class Visit>
void for_logits_rows(const Logits& logits, const Visit& visit) {
  parallel(logits.rows, logits.rows * logits.width,
           [&](Size index) { visit(index, Row{logits.values + index * logits.width, logits.num_tokens}); });
}

// Floats as unsigned integers in the same order, and back.
INLINE Word order_of(float value) {
  const Word bits = __builtin_bit_cast(Word, value + 0.f);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}
INLINE float float_of(Word order) {
  if (order < order_of(-kInfinity)) return -kInfinity;
  return __builtin_bit_cast(float, order >> 31 ? order ^ 1u << 31 : ~order);
}

// A value that just the fewest largest logits that weigh `wanted` reach, found a bit at a time.
template <class Weight>
float threshold(const Row& row, float wanted, const Weight& weight) {
  Word order = 0;
  for (Word bit = 1u << 31; bit && wanted > 0; bit >>= 1) {
    const float tried = float_of(order | bit);
    const float reached =
        row.sum(0, row.size, [&](Size i, Floats x) { return x >= tried ? weight(i) : Floats{}; });
    if (reached >= wanted) order |= bit;
    if (reached == wanted) break;
  }
  return float_of(order);
}

// Each token's mass against the likeliest one's, and 0 where min_p or top_k cuts.
class Masses {
 public:
  Masses(const Row& row, const Truncation& cuts, Size index, float peak)
      : row_(row), peak_(peak), temperature_(cuts.temperature[index] > 0 ? cuts.temperature[index] : 1) {
    Scratch<2> memory(Owner::kTask, {round_up(row.size, kBucket), num_buckets()});
    tokens = memory.next<float>(), buckets = memory.next<float>();
    const float floor = threshold(row, cuts.top_k[index], [](Size) { return splat(1.f); });
    const float min_p = cuts.min_p[index];
    total = weigh([&](Size i, Floats x) {
      Floats mass = exponential(scaled(x));
      mass = ((mass >= min_p) & (x >= floor)) ? mass : Floats{};
      store(tokens + i, mass);
      return mass;
    });
  }

  Size num_buckets() const { return divide_up(row_.size, kBucket); }
  INLINE Floats scaled(Floats x) const { return (x - peak_) / temperature_; }

  // Leaves in `buckets`, and returns, the mass of the tokens above a logit.
  float above(float logit) {
    return weigh([&](Size i, Floats x) { return x > logit ? load(tokens + i) : Floats{}; });
  }

  float *tokens, *buckets, total;

 private:
  template <class Mass>
  float weigh(const Mass& mass) {
    double all = 0;
    for (Size b = 0; b < num_buckets(); ++b)
      all += buckets[b] = row_.sum(b * kBucket, (b + 1) * kBucket, mass);
    return all;
  }

  const Row row_;
  const float peak_, temperature_;
};

// Threefry-2x32 as JAX uses it, so that a seed gives the same tokens on these kernels as on XLA.
struct Key {
  Word first, second;

  Key folded(Word number) const {
    constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
    const Word keys[] = {first, second, first ^ second ^ 0x1bd11bda};
    Word a = first, b = second + number;
    UNROLL for (int round = 0; round < 5; ++round) {
      UNROLL for (int i = 0; i < 4; ++i) {
        const int rotation = kRotations[round % 2 * 4 + i];
        a += b;
        b = a ^ (b << rotation | b >> (32 - rotation));
      }
      a += keys[(round + 1) % 3], b += keys[(round + 2) % 3] + round + 1;
    }
    return {a, b};
  }

  // Gumbel-max among `count` masses, with the noise from its `skip`-th number on.
  template <class Mass>
  Size pick(Size skip, Size count, const Mass& mass) const {
    Size winner = 0;
    double record = 0;
    for (Size i = 0; i < count; ++i) {
      if (!(mass(i) > 0)) continue;
      const Key bits = folded(skip + i);
      const float uniform = std::max(((bits.first ^ bits.second) >> 9) * 0x1p-23f, 0x1p-126f);
      const double odds = double(mass(i)) / -__builtin_logf(uniform);
      if (odds > record) record = odds, winner = i;
    }
    return winner;
  }
};

void run_best(const Logits& logits, Int* tokens, Int* finite) {
  for_logits_rows(logits, [&](Size index, const Row& row) {
    tokens[index] = row.first_equal(row.peak());
    Ints faults{};
    for (Size i = 0; i < logits.width; i += kLanes) {
      faults |= ~(magnitude(load(row.values + i, logits.width - i)) < kInfinity);
    }
    finite[index] = !any_of(faults);
  });
}

void run_sample(const Logits& logits, const Truncation& cuts, const Int* seeds, const Int* counters,
                Int* tokens) {
  for_logits_rows(logits, [&](Size index, const Row& row) {
    const float peak = row.peak(), top_p = cuts.top_p[index];
    tokens[index] = row.first_equal(peak);
    if (!(cuts.temperature[index] > 0)) return;
    Masses masses(row, cuts, index, peak);
    if (!(masses.total > 0 && masses.total < kInfinity)) return;
    const Key key = Key{Word(seeds[2 * index]), Word(seeds[2 * index + 1])}.folded(counters[index]);
    // A token outside the nucleus rules out itself and all below it, and the draw is made again.
    float floor = -kInfinity;
    for (Word attempt = 0;; ++attempt) {
      const Key noise = key.folded(attempt);
      const Size first =
          kBucket * noise.pick(kBucket, masses.num_buckets(), [&](Size b) { return masses.buckets[b]; });
      const auto left = [&](Size i) { return row.values[first + i] > floor ? masses.tokens[first + i] : 0; };
      tokens[index] = first + noise.pick(0, least(kBucket, row.size - first), left);
      if (!(top_p < 1)) return;
      const float above = masses.above(floor = row.values[tokens[index]]);
      if (!(above > 0 && above >= top_p * masses.total)) return;
    }
  });
}

void run_truncate(const Logits& logits, const Truncation& cuts, const Int* chosen, float* result) {
  for_logits_rows(logits, [&](Size index, const Row& row) {
    const Masses masses(row, cuts, index, row.peak());
    const float nucleus = cuts.top_p[index] < 1 ? cuts.top_p[index] * masses.total : 0;
    float floor = threshold(row, nucleus, [&](Size i) { return load(masses.tokens + i); });
    // Rounding at the edge of the nucleus must not leave out the token that was drawn.
    if (chosen[index] >= 0) floor = std::min(floor, row.values[chosen[index]]);
    const float lightest = cuts.min_p[index] == 0 && cuts.top_k[index] == 0 ? -1 : 0;
    for (Size i = 0; i < row.size; i += kLanes) {
      const Ints kept = (load(masses.tokens + i) > lightest) & (row.at(i) >= floor);
      store(result + index * row.size + i, kept ? masses.scaled(row.at(i)) : splat(-kInfinity), row.size - i);
    }
  });
}

// The ids of the `count` largest logits, best first and the lower id first among equals.
void find_top(const Row& row, Size count, Int* ids) {
  using Entry = std::uint64_t;  // the better, the smaller
  const auto entry = [&](Size id) { return Entry(~order_of(row.values[id])) << 32 | id; };
  Entry* heap = Scratch<1>(Owner::kTask, {2 * count}).next<Entry>();
  for (Size id = 0; id < count; ++id) heap[id] = entry(id);
  std::make_heap(heap, heap + count);
  for (Size i = count; i < row.size; i += kLanes) {
    if (!any_of(row.at(i) > row.values[Word(heap[0])])) continue;
    for (Size id = i; id < least(i + kLanes, row.size); ++id) {
      if (entry(id) > heap[0]) continue;
      std::pop_heap(heap, heap + count);
      heap[count - 1] = entry(id);
      std::push_heap(heap, heap + count);
    }
  }
  std::sort_heap(heap, heap + count);
  for (Size i = 0; i < count; ++i) ids[i] = Word(heap[i]);
}

void run_score(const Logits& logits, const Int* tokens, Size num_top, Int* all_ids, float* logprobs,
               Int* ranks) {
  for_logits_rows(logits, [&](Size index, const Row& row) {
    const Row whole{row.values, logits.width};
    const float peak = whole.peak();
    double total = 0;
    for (Size i = 0; i < whole.size; i += kBucket) {
      total += whole.sum(i, i + kBucket, [&](Size, Floats x) { return exponential(x - peak); });
    }
    const auto logit = [&](Int id) { return id < 0 ? -kInfinity : row.values[id]; };
    Int* ids = all_ids + index * (1 + num_top);
    ids[0] = tokens[index];
    if (num_top) find_top(row, num_top, ids + 1);
    const float log_total = __builtin_log(total), scored = logit(ids[0]);
    for (Size i = 0; i <= num_top; ++i)
      logprobs[index * (1 + num_top) + i] = logit(ids[i]) - peak - log_total;
    ranks[index] =
        1 + row.sum(0, row.size, [&](Size, Floats x) { return x > scored ? splat(1.f) : Floats{}; });
  });
}

}  // namespace
}  // namespace tpullm
