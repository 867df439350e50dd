// Reads the words of a packed panel, in each format, as the operands of a product.
#pragma once

#include <type_traits>

#include "streams.h"

namespace tpullm {
namespace {

// Each format has kPerWord weights in a word, the first in the low bits. `weight(word, i)` is the i-th.

struct Float32Format {
  static constexpr int kPerWord = 1;
  static constexpr bool kGrouped = false;
  static INLINE Floats weight(Words word, int) { return Floats(word); }
};

struct Bfloat16Format {
  static constexpr int kPerWord = 2;
  static constexpr bool kGrouped = false;
  static INLINE Floats weight(Words word, int i) { return Floats(i ? word & 0xffff0000 : word << 16); }
};

struct Int8Format {
  static constexpr int kPerWord = 4;
  static constexpr bool kGrouped = false;
  static INLINE Floats weight(Words word, int i) { return to_floats(Ints(word << (24 - 8 * i)) >> 24); }
};

struct Fp8Format {
  static constexpr int kPerWord = 4;
  static constexpr bool kGrouped = true, kHasZero = false;
  static INLINE Floats weight(Words word, int i) { return from_fp8(word << (24 - 8 * i)); }
};

struct Uint4Format {
  static constexpr int kPerWord = 8;
  static constexpr bool kGrouped = true, kHasZero = true;
  static INLINE Floats weight(Words word, int i) { return to_floats(Ints(word >> 4 * i & 15)); }
};

struct Uint8Format {
  static constexpr int kPerWord = 4;
  static constexpr bool kGrouped = true, kHasZero = true;
  static INLINE Floats weight(Words word, int i) { return to_floats(Ints(word >> 8 * i & 255)); }
};

struct Fp4Format {
  static constexpr int kPerWord = 8;
  static constexpr bool kGrouped = true, kHasZero = false;
  static INLINE Floats weight(Words word, int i) { return small_float<2, 1>(word << (28 - 4 * i)); }
};

// What unsigned integers are offset by, unless their groups have zeros of their own.
constexpr int kMiddleOfUint4 = 8, kMiddleOfUint8 = 128;

// A scale is float32, the bits of a bfloat16, or an exponent alone.
INLINE Floats group_scale(const Array& scales, Size index) {
  if (!scales) return splat(1.f);
  if (scales.dtype == Dtype::kFloat32) return load(scales.as<float>() + index);
  if (scales.dtype == Dtype::kUint16) return load(scales.as<Bfloat>() + index);
  return Floats(widened(scales.as<std::uint8_t>() + index) << 23);
}

INLINE const Word* panel_words(const MatmulJob& job, Size panel, Size row = 0) {
  return static_cast<const Word*>(PlainStream::address(job, panel, row));
}

template <class Format>
using StreamOf = std::conditional_t<std::is_same_v<Format, Bfloat16Format>, CompactStream, PlainStream>;

template <class Format, class Math>
class PanelReader {
 public:
  static constexpr int kStepsInAWord = Format::kPerWord / Math::kInputs;

  INLINE PanelReader(const MatmulJob& job, Size panel) : job_(job), panel_(panel) {}

  // Whether no word holds weights of two groups, as is so in every published checkpoint.
  static bool has_whole_words(const MatmulJob& job) {
    return job.groups == 1 || job.group_size % Format::kPerWord == 0;
  }

  // Takes up the scales of this input. Inputs come in order, and padding has those of the last group.
  INLINE void reach(Size input) {
    if constexpr (Format::kGrouped) {
      if (input < group_end_) return;
      while (input >= group_end_)
        group_end_ = ++group_ + 1 < job_.groups ? group_end_ + job_.group_size : kLargest;
      const Size index = (panel_ * job_.groups + group_) * kPanel;
      UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        scale_[v] = group_scale(job_.group_scale, index + v * kLanes);
        if constexpr (Format::kHasZero) {
          const std::uint8_t* zeros = job_.group_zero.as<std::uint8_t>();
          constexpr float kMiddle = Format::kPerWord == 8 ? kMiddleOfUint4 : kMiddleOfUint8;
          zero_[v] = zeros ? to_floats(Ints(widened(zeros + index + v * kLanes))) : splat(kMiddle);
        }
      }
    }
  }

  INLINE Floats weight(Words word, int i, int v) const {
    Floats weight = Format::weight(word, i);
    if constexpr (Format::kGrouped) {
      if constexpr (Format::kHasZero) weight -= zero_[v];
      weight *= scale_[v];
    }
    return weight;
  }

  // For a step of a word of the v-th vector.
  INLINE Words operand(Words word, int step, int v) const {
    if constexpr (kStepsInAWord == 1) return word;
    return tpullm::operand<Math, !Format::kGrouped>(
        [&](int i) { return weight(word, step * Math::kInputs + i, v); });
  }

 private:
  const MatmulJob& job_;
  const Size panel_;
  Size group_ = -1, group_end_ = 0;
  Floats scale_[kPanelVectors] = {}, zero_[kPanelVectors] = {};
};

}  // namespace
}  // namespace tpullm
