// Products of integer weights with activations that are rounded to int8, each group by its own peak.
#pragma once

#include "float_product.h"

namespace tpullm {
namespace {

struct RoundedGroup {
  Word words[kGroup / 4];
  float scale;
  std::int32_t start;  // undoes the offset that made the weights unsigned
};

template <int kBits>
struct IntegerInputs {
  static constexpr int kOffset = kBits == 4 ? kMiddleOfUint4 : kSignedWeights ? 0 : 128;

  const MatmulJob& job;
  const Size groups = divide_up(job.inputs, kGroup);
  RoundedGroup* const rounded =
      Scratch<1>(Owner::kJob, {job.rows * groups * Size(sizeof(RoundedGroup) / 4)}).next<RoundedGroup>();

  void set(Size row, const float* x) const {
    for (Size g = 0; g < groups; ++g, x += kGroup) {
      Floats peaks{}, total{};
      UNROLL for (int i = 0; i < kGroup; i += kLanes) peaks = larger(peaks, magnitude(load(x + i)));
      const float peak = max_of(peaks), factor = peak > 1e-30f ? 127 / peak : 0;
      Bytes bytes[kGroup / 16];
      UNROLL for (int i = 0; i < kGroup; i += kLanes) {
        const Floats shifted = fused(load(x + i), splat(factor), splat(kRounder));
        store_low(reinterpret_cast<std::int8_t*>(bytes) + i, Ints(Words(shifted) << 24) >> 24);
        total += shifted - kRounder;
      }
      // The low halves of a word's bytes are multiplied together, and then the high halves.
      if constexpr (kBits == 4) {
        UNROLL for (Bytes& some : bytes) some =
            shuffled(some, Bytes{0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15});
      }
      RoundedGroup& group = rounded[row * groups + g];
      __builtin_memcpy(group.words, bytes, kGroup);
      const float sum = sum_of(total);
      const bool finite = sum == sum;  // integers cannot carry a NaN, so the scale does
      group.scale = finite ? peak * (1.f / 127) : sum;
      group.start = finite ? starting(-kOffset * int(sum)) : 0;
    }
  }
};

template <int kBits>
struct IntegerProduct {
  using Inputs = IntegerInputs<kBits>;
  static constexpr int kWordsInAGroup = kGroup * kBits / 32;

  // `sums` is [panels, block.count, kPanel].
  static void run(const Inputs& x, const Block& block, Size first_panel, Size panels, float* sums) {
    if (block.count == 1 && panels == 2) return one_row(x, block.first, first_panel, sums);
    const int tiles = divide_up(block.count, kIntegerRows);
    const Size bytes = x.job.words * PlainStream::kRowBytes;
    const Size iterations = tiles * x.groups * (kPanelVectors / kTileVectors);
    for (Size panel = first_panel; panel < first_panel + panels; ++panel) {
      const Size ahead = iterations > x.groups ? bytes : 2 * kStreamBytes;
      Prefetcher prefetcher(panel_words(x.job, panel) + ahead / sizeof(Word), bytes, iterations);
      for (Size row = 0; row < block.count;) {
        const Size height = next_height(block.count - row, kIntegerRows);
        with_constant<kIntegerRows>(
            height, [&](auto rows) { tile<rows.value>(x, block.first + row, panel, sums, prefetcher); });
        row += height, sums += height * kPanel;
      }
    }
  }

  // Two panels at once, since two streams of memory arrive faster than one.
  static void one_row(const Inputs& x, Size row, Size panel, float* result) {
    constexpr Size kGroupWords = kWordsInAGroup * kPanel, kAhead = kStreamBytes / 2 / sizeof(Word);
    const Size apart = x.job.words * kPanel;
    Floats sums[2][1][kPanelVectors] = {};
    Group groups[] = {Group(x, row, panel, 0), Group(x, row, panel + 1, 0)};
    for (Size g = 0; g < x.groups; ++g) {
      // Past a panel's end, a stream goes on in the next panel that the other is not reading.
      const Size ahead = g * kGroupWords + kAhead + (g * kGroupWords + kAhead >= apart ? apart : 0);
      UNROLL for (int p = 0; p < 2; ++p) {
        UNROLL for (Size i = 0; i < kGroupWords; i += kLine / sizeof(Word)) {
          __builtin_prefetch(panel_words(x.job, panel + p) + ahead + i, 0, 2);
        }
        add_group(groups[p], sums[p]);
      }
    }
    UNROLL for (int i = 0; i < 2 * kPanelVectors; ++i) {
      store(result + i * kLanes, sums[i / kPanelVectors][0][i % kPanelVectors]);
    }
  }

  template <int kRows>
  static void tile(const Inputs& x, Size row, Size panel, float* result, Prefetcher& wanted) {
    Prefetcher prefetcher = wanted;
    for (Size column = 0; column < kPanel; column += kTileVectors * kLanes) {
      Floats sums[kRows][kTileVectors] = {};
      Group group(x, row, panel, column);
      for (Size g = 0; g < group.count; ++g) {
        prefetcher.fetch_some();
        add_group(group, sums);
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int v = 0; v < kTileVectors; ++v)
            store(result + r * kPanel + column + v * kLanes, sums[r][v]);
      }
    }
    wanted = prefetcher;
  }

  // A place among a panel's groups, for the outputs from `column` on and the rows from `row` on.
  struct Group {
    const Size count;
    const Word* words;
    const RoundedGroup* inputs;
    const Bfloat* scales = nullptr;

    INLINE Group(const Inputs& x, Size row, Size panel, Size column)
        : count(x.groups), words(panel_words(x.job, panel) + column), inputs(x.rounded + row * count) {
      if constexpr (kBits == 4)
        scales = x.job.group_scale.template as<Bfloat>() + panel * count * kPanel + column;
    }
  };

  // Adds a group's products, and moves on to the next.
  template <int kRows, int kVectors>
  static INLINE void add_group(Group& group, Floats (&sums)[kRows][kVectors]) {
    if constexpr (kBits == 4) __builtin_prefetch(group.scales + 2 * group.count * kPanel);
    Ints parts[kRows][kVectors];
    multiply_group(group.words, group.inputs, group.count, parts);
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats scale = kBits == 4 ? load(group.scales + v * kLanes) : splat(1.f);
      UNROLL for (int r = 0; r < kRows; ++r) {
        const float input_scale = group.inputs[r * group.count].scale;
        sums[r][v] = fused(to_floats(totals_of(parts[r][v])), scale * input_scale, sums[r][v]);
      }
    }
    group.words += kWordsInAGroup * kPanel, ++group.inputs;
    if constexpr (kBits == 4) group.scales += kPanel;
  }

  // The sums are integers, so however they are taken they come out alike. Rows' inputs lie `apart`.
  template <int kRows, int kVectors>
  static INLINE void multiply_group(const Word* words, const RoundedGroup* inputs, Size apart,
                                    Ints (&parts)[kRows][kVectors]) {
    constexpr int kPaired = RowPair::kExists ? kRows / 2 * 2 : 0;
    UNROLL for (int r = kPaired; r < kRows; ++r) {
      UNROLL for (Ints& part : parts[r]) part = inputs[r * apart].start + Ints{};
    }
    UNROLL for (int step = 0; step < kGroup / 4; ++step) {
      Words some[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) some[v] = weights(words + v * kLanes, step);
      UNROLL for (int r = kPaired; r < kRows; ++r) {
        const Words input = splat(inputs[r * apart].words[step]);
        UNROLL for (int v = 0; v < kVectors; ++v) parts[r][v] = add_products(parts[r][v], some[v], input);
      }
    }
    if constexpr (kPaired > 0) multiply_pairs<kPaired / 2, RowPair>(words, inputs, apart, parts);
  }

  template <int kPairs, class Pair, int kVectors>
  static INLINE void multiply_pairs(const Word* words, const RoundedGroup* inputs, Size apart,
                                    Ints (*parts)[kVectors]) {
    Pair pairs[kPairs][kVectors];
    UNROLL for (int i = 0; i < kPairs; ++i) {
      UNROLL for (Pair& pair : pairs[i]) pair =
          Pair(inputs[2 * i * apart].start, inputs[(2 * i + 1) * apart].start);
    }
    UNROLL for (int step = 0; step < kGroup / 4; step += 2) {
      UNROLL for (int i = 0; i < kPairs; ++i) {
        const Word *one = inputs[2 * i * apart].words + step,
                   *other = inputs[(2 * i + 1) * apart].words + step;
        UNROLL for (int v = 0; v < kVectors; ++v) {
          pairs[i][v].add(weights(words + v * kLanes, step), weights(words + v * kLanes, step + 1), one,
                          other);
        }
      }
    }
    UNROLL for (int i = 0; i < kPairs; ++i) {
      UNROLL for (int v = 0; v < kVectors; ++v) pairs[i][v].split(parts[2 * i][v], parts[2 * i + 1][v]);
    }
  }

  static INLINE Words weights(const Word* group, int step) {
    if constexpr (kBits == 4) return load_words(group + step / 2 * kPanel) >> step % 2 * 4 & 0x0f0f0f0f;
    return load_words(group + step * kPanel) ^ Inputs::kOffset * 0x01010101u;
  }
};

}  // namespace
}  // namespace tpullm
