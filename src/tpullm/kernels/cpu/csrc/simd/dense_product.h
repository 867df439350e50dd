// Products of any two views, for gradients. Both are copied, a piece at a time, into the layouts of tile.h.
#pragma once

#include <vector>

#include "float_product.h"

namespace tpullm {
namespace {

// Each operand is staged once for a block, so large ones are fastest, even if their sums leave the L2 cache.
constexpr Size kMostRows = 516, kMostColumns = 5 * kChunk;

struct Range {
  Size first, count;
};

// Swaps each pair of squares of side kSide across the diagonal, and then those of half that side.
template <int kSide = kLanes / 2>
INLINE void transpose(Floats (&square)[kLanes]) {
  UNROLL for (int i = 0; i < kLanes; ++i) {
    if (!(i & kSide))
      exchange<kSide>(square[i], square[i + kSide], std::make_integer_sequence<int, kLanes>());
  }
  if constexpr (kSide > 1) transpose<kSide / 2>(square);
}

// Where staged floats go: runs of `width` columns, each with its rows `width` apart.
template <Size kWidth>
struct Stage {
  float* data;

  INLINE float* at(Size row, Size column) const {
    return data + std::size_t(column) / kWidth * kChunk * kWidth + row * kWidth +
           std::size_t(column) % kWidth;
  }
};

template <class Item>
INLINE void prefetch_row(const Item* row, Size count) {
  for (Size i = 0; i < count; i += kLine / sizeof(Item)) __builtin_prefetch(row + i);
}

// Copies part of a view, and pads it with zeros to whole vectors both ways.
template <class Item, Size kWidth>
void copy_items(const View& view, Range rows, Range columns, Stage<kWidth> stage) {
  if (!view.transposed) {
    for (Size r = 0; r < round_up(rows.count, kLanes); ++r) {
      const Size count = r < rows.count ? columns.count : 0;
      const Item* row = count ? view.row<Item>(rows.first + r) + columns.first : nullptr;
      // Rows lie far apart, so the hardware does not see them coming.
      if (r + kLanes < rows.count)
        prefetch_row(view.row<Item>(rows.first + r + kLanes) + columns.first, count);
      for (Size c = 0; c < columns.count; c += kLanes)
        store(stage.at(r, c), count ? load(row + c, count - c) : Floats{});
    }
    return;
  }
  for (Size c = 0; c < columns.count; c += kLanes) {
    const Item* stored[kLanes];
    for (Size i = 0; i < kLanes; ++i) {
      stored[i] = view.row<Item>(columns.first + least(c + i, columns.count - 1)) + rows.first;
      if (c + i + kLanes < columns.count)
        prefetch_row(view.row<Item>(columns.first + c + i + kLanes) + rows.first, rows.count);
    }
    for (Size r = 0; r < rows.count; r += kLanes) {
      Floats square[kLanes];
      if (r + kLanes <= rows.count && c + kLanes <= columns.count) {
        UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(stored[i] + r);
      } else {
        UNROLL for (int i = 0; i < kLanes; ++i) square[i] =
            c + i < columns.count ? load_few(stored[i] + r, least(rows.count - r, kLanes)) : Floats{};
      }
      transpose(square);
      float* const corner = stage.at(r, c);
      UNROLL for (int i = 0; i < kLanes; ++i) store(corner + i * kWidth, square[i]);
    }
  }
}

auto dequantizer_of(Format format) {
  constexpr decltype(&FloatProduct<Float32Format, Wide>::dequantize) kByFormat[] = {
      FloatProduct<Float32Format, Wide>::dequantize, FloatProduct<Bfloat16Format, Wide>::dequantize,
      FloatProduct<Int8Format, Wide>::dequantize,    FloatProduct<Fp8Format, Wide>::dequantize,
      FloatProduct<Uint4Format, Wide>::dequantize,   FloatProduct<Fp4Format, Wide>::dequantize,
      FloatProduct<Uint8Format, Wide>::dequantize};
  return kByFormat[int(format)];
}

// Stages at most kChunk by kChunk of the right operand, as panels.
void stage_right(const Product& product, Range steps, Range columns, Stage<kPanel> stage) {
  // The last panel's unused columns are multiplied too.
  if (columns.count % kPanel)
    __builtin_memset(stage.at(0, columns.count / kPanel * kPanel), 0, 4 * kChunk * kPanel);
  if (!product.packed) {
    if (product.right.dtype == Dtype::kFloat32)
      return copy_items<float>(product.right, steps, columns, stage);
    return copy_items<Bfloat>(product.right, steps, columns, stage);
  }
  const MatmulJob& matrix = *product.packed;
  alignas(kLine) Word weights[kChunk * kPanel];
  const View outputs_by_input{weights, Dtype::kFloat32, kPanel, nullptr, true};
  for (Size step = 0; step < steps.count; step += kPanel) {
    const Size panel = product.first_panel + (steps.first + step) / kPanel * matrix.parts;
    Prefetcher nothing;
    dequantizer_of(matrix.format)(matrix, panel, columns.first, round_up(columns.count, kGroup), weights,
                                  nothing);
    const Range outputs{0, least(kPanel, steps.count - step)};
    copy_items<float>(outputs_by_input, outputs, {0, columns.count}, Stage<kPanel>{stage.at(step, 0)});
  }
}

void write_sums(const Product& product, Range rows, Range columns, const float* sums) {
  const auto row_of = [&](const View& view, Size r) {
    if (!view.data) return static_cast<float*>(nullptr);
    if (r + 4 < rows.count) prefetch_row(view.row<float>(rows.first + r + 4) + columns.first, columns.count);
    return view.row<float>(rows.first + r) + columns.first;
  };
  const Size whole = columns.count / kPanel * kPanel, stride = rows.count;
  for (Size r = 0; r < rows.count; ++r) {
    float *const result = row_of(product.result, r), *const addend = row_of(product.addend, r);
    const auto write = [&](Size panel_start, Size c, Size count) {
      const Floats sum = load(sums + panel_start * stride + r * kPanel + (c - panel_start));
      store(result + c, addend ? sum + load(addend + c, count) : sum, count);
    };
    for (Size start = 0; start < whole; start += kPanel) {
      UNROLL for (Size i = 0; i < kPanel; i += kLanes) write(start, start + i, kLanes);
    }
    for (Size c = whole; c < columns.count; c += kLanes) write(whole, c, columns.count - c);
  }
}

// The floats that `multiply_block` works in.
constexpr Size kBlockRoom = round_up(kMostRows, kLanes) * kChunk + kChunk * kChunk + kMostRows * kMostColumns;

void multiply_block(const Product& product, Range rows, Range columns, float* room) {
  const Stage<kChunk> left{room};
  const Stage<kPanel> right{left.data + round_up(kMostRows, kLanes) * kChunk};
  float* const sums = right.data + kChunk * kChunk;  // [panels, rows, kPanel]
  if (!product.depth) __builtin_memset(sums, 0, 4 * rows.count * round_up(columns.count, kPanel));
  for (Size step = 0; step < product.depth; step += kChunk) {
    const Range steps{step, least(kChunk, product.depth - step)};
    copy_items<float>(product.left, rows, steps, left);
    for (Size first = 0; first < columns.count; first += kChunk) {
      const Size count = least(kChunk, columns.count - first);
      stage_right(product, steps, {columns.first + first, count}, right);
      for (Size column = 0; column < count; column += kPanel) {
        const Tile tile{reinterpret_cast<const Word*>(left.data), round_up(steps.count, kUnroll),
                        sums + (first + column) * rows.count, step == 0,
                        int(divide_up(least(kPanel, count - column), kLanes))};
        Prefetcher nothing;
        multiply<Wide>(tile, rows.count, WholePanel{reinterpret_cast<const Word*>(right.at(0, column))},
                       nothing);
      }
    }
  }
  write_sums(product, rows, columns, sums);
}

// Calls `visit(rows, columns)` for each block. Their rows are cut into a multiple of `even` pieces.
template <class Visit>
void for_blocks(const Product& product, Size even, Size width, const Visit& visit) {
  const Size rows = product.rows, pieces = round_up(divide_up(rows, kMostRows), even);
  for (Size i = 0; i < pieces; ++i) {
    const Size first = rows * i / pieces, count = rows * (i + 1) / pieces - first;
    for (Size column = 0; column < product.columns; column += width)
      visit(Range{first, count}, Range{column, least(width, product.columns - column)});
  }
}

// On the calling thread.
void multiply_alone(const Product& product, float* room) {
  for_blocks(product, 1, kMostColumns,
             [&](Range rows, Range columns) { multiply_block(product, rows, columns, room); });
}

void run_products(const Product* products, Size count) {
  struct Task {
    const Product* product;
    Range rows, columns;
  };
  std::vector<Task> tasks;
  Size cycles = 0;
  for (const Product* product = products; product < products + count; ++product) {
    // Threads share a product by its columns if it has plenty, and else by its rows too.
    const Size threads = num_threads();
    const bool is_wide = product->columns >= 16 * threads * kMostColumns,
               is_low = product->rows < 32 * threads;
    for_blocks(*product, is_wide || is_low ? 1 : threads, is_low ? kChunk : kMostColumns,
               [&](Range rows, Range columns) { tasks.push_back({product, rows, columns}); });
    cycles += (product->rows + 8) * product->columns * (product->depth + 8) / kLanes;
  }
  parallel(tasks.size(), cycles, [&](Size index) {
    const Task& task = tasks[index];
    multiply_block(*task.product, task.rows, task.columns,
                   Scratch<1>(Owner::kTask, {kBlockRoom}).next<float>());
  });
}

// Transposes each panel's rows, and alternates the panels of the parts.
void run_pack_floats(const float* plain, Size count, Size parts, Size panels, Size width, float* packed) {
  parallel(count * parts * panels, count * parts * panels * width * kPanel, [&](Size from) {
    const Size to = (from / (parts * panels) * panels + from % panels) * parts + from / panels % parts;
    const View rows = View::of(plain + from * kPanel * width, width);
    copy_items<float>(rows.flipped(), {0, width}, {0, kPanel}, Stage<kPanel>{packed + to * kPanel * width});
  });
}

}  // namespace
}  // namespace tpullm
