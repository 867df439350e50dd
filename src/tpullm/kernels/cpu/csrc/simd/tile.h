// The inner loop of products, which the matmul and attention share: some rows times one panel.
#pragma once

#include "vectors.h"

namespace tpullm {
namespace {

constexpr int kPanelVectors = kPanel / kLanes;
constexpr Size kLine = 64;

// Memory that is needed next. Asking for it a little at a time lets it arrive while this is computed.
struct Prefetcher {
  const char *next = nullptr, *end = nullptr;
  Size stride = 0;

  Prefetcher() = default;
  // A burst would stall the core and then leave the memory idle, so a line may be asked for several times.
  Prefetcher(const void* start, Size bytes, Size iterations)
      : next(static_cast<const char*>(start)),
        end(next + bytes),
        stride(most(unsigned(bytes + iterations - 1) / unsigned(iterations), kLine / 4)) {}

  INLINE void fetch_some() {
    if (next >= end) return;
    const char* line = next;
    next += stride;
    do {
      __builtin_prefetch(line, 0, 2);
      asm("" : "+r"(line));  // or the compiler works out where the loop ends, at some length
    } while ((line += kLine) < next);
  }
};

// A product is a whole number of iterations, of this many steps.
constexpr int kUnroll = 4;

// A panel is read as `word(i, v)`: the v-th vector of the iteration's i-th row of words. Each word is a
// step's operand or, with kSteps of 2, the two bfloat16 that two steps take as float32.
struct WholePanel {
  static constexpr int kSteps = 1;
  static constexpr Size kInputStride = 128;
  const Word* words;

  INLINE Words word(int i, int v) const { return load_words(words + i * kPanel + v * kLanes); }
  INLINE void skip_vectors(int count) { words += count * kLanes; }
  INLINE void advance() { words += kUnroll * kPanel; }
};

struct Tile {
  const Word* x;  // [rows, Panel::kInputStride]
  Size steps;
  float* sums;                  // [rows, kPanel]
  bool fresh;                   // `sums` holds nothing yet
  int vectors = kPanelVectors;  // how many of the panel's are wanted
};

template <class Math, class Panel, int kRows>
__attribute__((noinline)) void multiply_tile(const Tile& tile, const Panel& whole, Prefetcher& wanted) {
  Prefetcher prefetcher = wanted;
  for (int column = 0; column < tile.vectors; column += kTileVectors) {
    Floats sums[kRows][kTileVectors] = {};
    Panel panel = whole;
    panel.skip_vectors(column);
    for (const Word *x = tile.x, *end = x + tile.steps; x < end; x += kUnroll, panel.advance()) {
      prefetcher.fetch_some();
      UNROLL for (int step = 0; step < kUnroll; ++step) {
        Words weights[kTileVectors];
        UNROLL for (int v = 0; v < kTileVectors; ++v) {
          const Words word = panel.word(step / Panel::kSteps, v);
          weights[v] = Panel::kSteps == 1 ? word : step % 2 ? word & 0xffff0000 : word << 16;
        }
        UNROLL for (int r = 0; r < kRows; ++r) {
          const Word& input = x[r * Panel::kInputStride + step];
          const Words inputs = splat(input);
          // A core that shares its front end is short of instructions, and then of loads. This balances them.
          UNROLL for (int v = 0; v < kTileVectors; ++v) {
            sums[r][v] = r % 3 ? Math::step(sums[r][v], weights[v], inputs)
                               : Math::step_from(sums[r][v], weights[v], input);
          }
        }
      }
    }
    // Adding these to the earlier sums only now keeps the rounding of a long product small.
    float* totals = tile.sums + column * kLanes;
    if (!tile.fresh) {
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int v = 0; v < kTileVectors; ++v) sums[r][v] += load(totals + r * kPanel + v * kLanes);
      }
    }
    asm("" : "+r"(totals));  // or the compiler keeps each sum's address from above, on the stack
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kTileVectors; ++v) store(totals + r * kPanel + v * kLanes, sums[r][v]);
    }
  }
  wanted.next = prefetcher.next;
}

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls `use(Constant<count>())`, for a count from 1 to kMost.
template <int kMost, class Use>
INLINE void with_constant(Size count, const Use& use) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, use);
  }
  use(Constant<kMost>());
}

// How many iterations `multiply` takes.
INLINE Size iterations_of(Size rows, Size steps) {
  return divide_up(rows, kTileRows) * (steps / kUnroll) * (kPanelVectors / kTileVectors);
}

// The height of the next tile. The last two share their rows, since a very low one is slow.
INLINE Size next_height(Size rows, Size highest) {
  return rows <= highest ? rows : rows < 2 * highest ? (rows + 1) / 2 : highest;
}

// Each height takes time to compile, and the others are made of these.
constexpr bool has_tile(Size height) { return height <= 6 || height % 4 == 0; }

template <class Math, class Panel>
void multiply(Tile tile, Size rows, const Panel& panel, Prefetcher& prefetcher) {
  while (rows > 0) {
    Size height = next_height(rows, kTileRows);
    if (!has_tile(height)) height = rows < 8 ? 4 : rows < 12 ? 6 : rows < 16 ? 8 : 12;
    with_constant<kTileRows>(height, [&](auto count) {
      if constexpr (has_tile(count.value)) multiply_tile<Math, Panel, count.value>(tile, panel, prefetcher);
    });
    tile.x += height * Panel::kInputStride, tile.sums += height * kPanel, rows -= height;
  }
}

// Stores a row's inputs from the `index`-th on, as `Math` takes them.
template <class Math>
INLINE void store_inputs(Word* row, Size index, Floats x) {
  if constexpr (Math::kInputs == 1) {
    store(row + index, Words(x));
  } else {
    store(reinterpret_cast<Bfloat*>(row) + index, x);
  }
}

// A step's operand from `value(0)` and, if a step takes two inputs, `value(1)`. kExact spares the rounding.
template <class Math, bool kExact, class Value>
INLINE Words operand(const Value& value) {
  if constexpr (Math::kInputs == 1) return Words(value(0));
  if constexpr (kExact) return Words(value(0)) >> 16 | Words(value(1));
  return rounded_to_bfloat(value(0)) >> 16 | (rounded_to_bfloat(value(1)) & 0xffff0000);
}

}  // namespace
}  // namespace tpullm
