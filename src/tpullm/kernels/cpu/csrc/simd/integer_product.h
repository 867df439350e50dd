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

  static void run(const Inputs& x, const Block& block, Size first_panel, Size panels, float* sums) {
    const int tiles = divide_up(block.count, kIntegerRows);
    const Size words = x.job.words * kPanel, iterations = tiles * x.groups * (kPanelVectors / kTileVectors);
    for (Size panel = first_panel; panel < first_panel + panels; ++panel) {
      const Word* next = panel_words(x.job, panel) + (iterations > x.groups ? words : 1024);
      Prefetcher prefetcher(next, words * sizeof(Word), iterations);
      for (Size row = 0; row < block.count;) {
        const Size height = next_height(block.count - row, kIntegerRows);
        with_constant<kIntegerRows>(
            height, [&](auto rows) { tile<rows.value>(x, block.first + row, panel, sums, prefetcher); });
        row += height, sums += height * kPanel;
      }
    }
  }

  static INLINE Words weights(const Word* group, int step) {
    if constexpr (kBits == 4) return load_words(group + step / 2 * kPanel) >> step % 2 * 4 & 0x0f0f0f0f;
    return load_words(group + step * kPanel) ^ Inputs::kOffset * 0x01010101u;
  }

  template <int kRows>
  static void tile(const Inputs& x, Size row, Size panel, float* result, Prefetcher& wanted) {
    Prefetcher prefetcher = wanted;
    const Size groups = x.groups;
    for (Size column = 0; column < kPanel; column += kTileVectors * kLanes) {
      const Word* words = panel_words(x.job, panel) + column;
      const RoundedGroup* inputs = x.rounded + row * groups;
      const Bfloat* scales =
          kBits == 4 ? x.job.group_scale.template as<Bfloat>() + panel * groups * kPanel : nullptr;
      Floats sums[kRows][kTileVectors] = {};
      for (Size g = 0; g < groups; ++g, ++inputs, words += kWordsInAGroup * kPanel) {
        prefetcher.fetch_some();
        if constexpr (kBits == 4) __builtin_prefetch(scales + (g + 16) * kPanel);
        Ints parts[kRows][kTileVectors];
        UNROLL for (int r = 0; r < kRows; ++r) {
          UNROLL for (int v = 0; v < kTileVectors; ++v) parts[r][v] = inputs[r * groups].start + Ints{};
        }
        UNROLL for (int step = 0; step < kGroup / 4; ++step) {
          Words some[kTileVectors];
          UNROLL for (int v = 0; v < kTileVectors; ++v) some[v] = weights(words + v * kLanes, step);
          UNROLL for (int r = 0; r < kRows; ++r) {
            const Words input = splat(inputs[r * groups].words[step]);
            UNROLL for (int v = 0; v < kTileVectors; ++v) parts[r][v] =
                add_products(parts[r][v], some[v], input);
          }
        }
        UNROLL for (int v = 0; v < kTileVectors; ++v) {
          const Floats scale = kBits == 4 ? load(scales + g * kPanel + column + v * kLanes) : splat(1.f);
          UNROLL for (int r = 0; r < kRows; ++r) {
            sums[r][v] =
                fused(to_floats(totals_of(parts[r][v])), scale * inputs[r * groups].scale, sums[r][v]);
          }
        }
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int v = 0; v < kTileVectors; ++v)
            store(result + r * kPanel + column + v * kLanes, sums[r][v]);
      }
    }
    wanted = prefetcher;
  }
};

}  // namespace
}  // namespace tpullm
