// A tile of the KV pool as the panels of attention's two products.
//
// Pages of float32 or bfloat16 are read where they lie. A copy in the L1 cache stands in for fp8, for sizes
// that are no whole number of vectors, for values that lie beside slots which must not be read, and for
// latent values, which are stored as keys are.
#pragma once

#include "tile.h"

namespace tpullm {
namespace {

// The keys from `first` to `stop`, within the tile that starts at `tile`.
struct Stretch {
  const std::int32_t* blocks;
  Size tile, first, stop;
};

// Like a WholePanel, but each vector and each iteration may lie anywhere: their addresses add up.
template <int kStepsInAWord>
struct ScatteredPanel {
  static constexpr int kSteps = kStepsInAWord;
  static constexpr Size kInputStride = kKeys;
  const std::uintptr_t *vectors, *iterations;
  Size offset, row_bytes;

  INLINE Words word(int i, int v) const {
    return load_words(reinterpret_cast<const Word*>(vectors[v] + *iterations + offset + i * row_bytes));
  }
  INLINE void skip_vectors(int count) { vectors += count; }
  INLINE void advance() { ++iterations; }
};

// The words of `count` floats, or of as many pairs of narrower items as pairs of bfloat16. The rest are zero.
template <class Stored>
INLINE Words load_stored(const Stored* pointer, Size count) {
  if constexpr (sizeof(Stored) > 1) return Words(load(reinterpret_cast<const float*>(pointer), count));
  const Words pairs = Words(load(reinterpret_cast<const Bfloat*>(pointer), count));
  return Words(from_fp8(pairs << 8)) >> 16 | Words(from_fp8(pairs));
}

template <class Math, class Stored>
class Pages {
 public:
  static constexpr int kPair = sizeof(Stored) < 4 ? 2 : 1;
  using Panel = ScatteredPanel<kPair / Math::kInputs>;

  // `stage` has room for the words of a tile's keys and values, with the heads padded to whole panels.
  Pages(const AttentionJob& job, Size head, const Stretch& stretch, Size key_steps, Word* stage)
      : job_(job),
        head_(head),
        stretch_(stretch),
        size_(job.block_size),
        width_(round_up(job.value_dim, kPanel)) {
    const Size key_width = round_up(job.head_dim, kPanel);
    const bool in_place = sizeof(Stored) > 1 && job.head_dim == key_width && size_ % kRun == 0;
    key_row_bytes_ = (in_place ? size_ : kKeys) * sizeof(Word);
    UNROLL for (int i = 0; i < kIterations; ++i) key_iterations_[i] =
        i * kUnroll / Panel::kSteps * key_row_bytes_;
    UNROLL for (int v = 0; v < kPanelVectors; ++v) value_vectors_[v] = v * sizeof(Words);
    const Stored *keys = nullptr, *values = nullptr;
    for (Size run = 0; run < kKeys; run += kRun) {
      const Size first = stretch.tile + run;
      // Keys outside the stretch may be anything, as their scores are masked.
      if (in_place && first < stretch.stop)
        keys = key_at(first), values = job.latent ? nullptr : value_at(first);
      for (Size i = 0; i < kRun; i += kLanes) {
        if (!in_place && first + i < stretch.stop)
          copy_keys(first + i, key_steps / Panel::kSteps, stage + run + i);
        key_vectors_[(run + i) / kLanes] = in_place ? address(keys + i * kPair) : address(stage + run + i);
      }
      for (Size i = 0; i < kRun && first + i < stretch.stop; i += kTokensInATurn) {
        const bool whole = values && first + i >= stretch.first && first + i + kTokensInATurn <= stretch.stop;
        Word* copy = stage + kKeys * key_width + (run + i) / kPair * width_;
        for (Size row = 0; !whole && row < kTokensInATurn / kPair; ++row) {
          if (job.latent) {
            copy_latents(first + i + row * kPair, copy + row * width_);
          } else {
            copy_values(first + i + row * kPair, copy + row * width_);
          }
        }
        value_iterations_[(run + i) / kTokensInATurn] = whole ? address(values + i * width_) : address(copy);
      }
    }
  }

  // The panel of the keys from the tile's `key`-th on, for up to kKeys steps from `step` on.
  Panel keys(Size key, Size step) const {
    return {key_vectors_ + key / kLanes, key_iterations_, step / Panel::kSteps * key_row_bytes_,
            key_row_bytes_};
  }

  // The panel of the dimensions from `first` on. Its steps are counted from the start of the tile.
  Panel values(Size first) const { return {value_vectors_, value_iterations_, first * 4, width_ * 4}; }
  Size value_steps() const { return divide_up(stretch_.stop - stretch_.tile, kTokensInATurn) * kUnroll; }

 private:
  static constexpr int kIterations = kKeys / kUnroll, kTokensInATurn = kUnroll * Math::kInputs;
  static constexpr int kRun = 16;  // tokens that lie in one page, if pages are read in place

  static std::uintptr_t address(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

  INLINE const Stored* page(unsigned key) const {
    return reinterpret_cast<const Stored*>(job_.page(head_, stretch_.blocks[key / size_]));
  }
  INLINE const Stored* key_at(unsigned key) const { return page(key) + key % size_ * kPair; }
  // The row of pairs that holds a token's value.
  INLINE const Stored* value_at(unsigned key) const {
    return page(key) + job_.part_size() + key % size_ / kPair * kPair * job_.head_dim;
  }

  __attribute__((noinline)) void copy_keys(Size first, Size rows, Word* to) const {
    const Size stored_rows = divide_up(job_.head_dim, kPair), stride = size_ * kPair;
    if (size_ % kLanes == 0) {
      const Stored* keys = key_at(first);
      for (Size i = 0; i < stored_rows; ++i) store(to + i * kKeys, load_stored(keys + i * stride, kLanes));
    } else {
      const Stored* keys[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) keys[lane] = key_at(least(first + lane, stretch_.stop - 1));
      for (Size i = 0; i < stored_rows; ++i) {
        Stored items[kLanes * kPair];
        for (int j = 0; j < kLanes * kPair; ++j) items[j] = keys[j / kPair][i * stride + j % kPair];
        store(to + i * kKeys, load_stored(items, kLanes));
      }
    }
    for (Size i = stored_rows; i < rows; ++i) store(to + i * kKeys, Words{});
  }

  // One row of words. Slots outside the stretch may hold NaN, and zero times that is NaN, so they become
  // zero.
  __attribute__((noinline)) void copy_values(Size first, Word* to) const {
    const Stored* rows[kPair];
    int shifts[kPair];
    for (int i = 0; i < kPair; ++i) {
      const unsigned key = first + i;
      rows[i] = key >= stretch_.first && key < stretch_.stop ? value_at(key) : nullptr;
      shifts[i] = key % size_ % kPair * 16;
    }
    for (Size column = 0; column < width_; column += kLanes) {
      const auto words = [&](int i) {
        return rows[i] ? load_stored(rows[i] + column * kPair, job_.head_dim - column) : Words{};
      };
      if (rows[0] == rows[kPair - 1]) {
        store(to + column, words(0));
      } else {
        store(to + column, (words(0) >> shifts[0] & 0xffff) | words(kPair - 1) >> shifts[kPair - 1] << 16);
      }
    }
  }

  // The same, from the keys. Every query head reads them, which repays turning them item by item.
  __attribute__((noinline)) void copy_latents(Size first, Word* to) const {
    const Stored* keys[kPair];
    for (int i = 0; i < kPair; ++i) {
      keys[i] = first + i >= stretch_.first && first + i < stretch_.stop ? key_at(first + i) : nullptr;
    }
    for (Size column = 0; column < width_; column += kLanes) {
      Stored items[kLanes * kPair] = {};
      const int count = least(kLanes, job_.value_dim - column);
      for (int i = 0; i < kPair; ++i) {
        for (int d = 0; keys[i] && d < count; ++d) {
          items[d * kPair + i] = keys[i][(column + d / kPair * kPair) * size_ + d % kPair];
        }
      }
      store(to + column, load_stored(items, kLanes));
    }
  }

  const AttentionJob& job_;
  const Size head_;
  const Stretch& stretch_;
  const unsigned size_;
  const Size width_;
  Size key_row_bytes_;
  std::uintptr_t key_vectors_[kKeys / kLanes], key_iterations_[kIterations];
  std::uintptr_t value_vectors_[kPanelVectors], value_iterations_[kIterations];
};

}  // namespace
}  // namespace tpullm
