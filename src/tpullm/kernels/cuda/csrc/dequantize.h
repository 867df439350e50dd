// Turns a matrix's codes into pairs of weights, with the values that the XLA form has.
//
// A card converts numbers far more slowly than it streams them. So bits are moved into the fields of two
// 16-bit floats, and arithmetic on that pair does the rest.
#pragma once

#include "common.h"

// Every code, less its zero point, is exact in either type.
constexpr bool IN_BF16 = is_same<T, bf16> && CAPABILITY >= 80;
using Half = Either<IN_BF16, bf16, f16>;
constexpr int MANTISSA_BITS = IN_BF16 ? 7 : 10, EXPONENT_BIAS = IN_BF16 ? 127 : 15;
constexpr bool IS_MXFP4 = is_same<Scale, u8>;

constexpr u32 twice(u32 half) { return half * 0x00010001; }
constexpr Pair<Half> two_to(int power) { return {twice((power + EXPONENT_BIAS) << MANTISSA_BITS)}; }
constexpr Pair<Half> ZEROS = {0}, ONES = two_to(0), MINUS_ONES = {ONES.bits | twice(0x8000)};
// A small integer in the lowest bits of this number adds itself to it.
constexpr u32 BASE = two_to(MANTISSA_BITS).bits;

// A group's scale and zero point, as they are stored.
struct StoredGroup {
  Scale scale;
  u8 zero;
};

INLINE StoredGroup stored_group(const Scale* scale, const u8* zero, i64 output, u32 input) {
  if constexpr (GROUP_SIZE == 0) return {};
  const i64 group = output * NUM_GROUPS + input / max(GROUP_SIZE, 1);
  return {scale[group], HAS_ZERO ? zero[group] : u8(0)};
}

// The same, ready for a run of weights.
struct Group {
  float scale;
  Pair<Half> upper_scale, lower_scale;  // in bfloat16, these add up to the scale's first 16 bits
  Pair<Half> offset;                    // added to a code, it takes off the zero point
};

template <class Number>
INLINE float scale_value(Number scale) {
  if constexpr (is_same<Number, u8>) {
    return __uint_as_float(u32(scale) << 23);  // MXFP4's scales are exponents
  } else {
    return widen(scale);
  }
}

INLINE Group prepared(StoredGroup stored) {
  const float scale = scale_value(stored.scale);
  const u32 upper = __float_as_uint(scale) & 0xFFFF0000;
  const float lower = scale - __uint_as_float(upper);
  Group group = {scale, {upper | upper >> 16}, pair_of<Half>(lower, lower)};
  if constexpr (BITS == 4) {
    group.offset = {BASE | twice(0x8000 | (HAS_ZERO ? stored.zero : 8))};
  } else if constexpr (HAS_ZERO) {
    group.offset = pair_of<Half>(128 - stored.zero, 128 - stored.zero);
  }
  return group;
}

// Decodes floats of BITS bits, whose mantissas have MANTISSA of them.
template <int MANTISSA, int BIAS>
INLINE Pair<Half> small_floats(u32 codes) {
  constexpr int SHIFT = MANTISSA_BITS - MANTISSA;
  constexpr u32 SIZE_MASK = twice(((1 << (BITS - 1)) - 1) << SHIFT);
  const u32 bits = masked_into(codes << SHIFT, SIZE_MASK, codes << (16 - BITS) & twice(0x8000));
  return fma({bits}, two_to(EXPONENT_BIAS - BIAS), ZEROS);
}

// Returns the codes at `index` and after it, less their zero point.
INLINE Pair<Half> unscaled(const Chunk& span, int index, const Group& group) {
  const u32 word = span.words[index * BITS / 32];
  const int byte = index * BITS / 8 % 4;
  // Each half gets a code in its lowest bits, and anything above it.
  if constexpr (BITS == 4) {
    const u32 codes = __byte_perm(word, word >> 4, 0x0400 + 0x0101 * byte);
    if constexpr (IS_MXFP4) return small_floats<1, 1>(codes);
    return fma({masked_into(codes, twice(0x0F), BASE)}, ONES, group.offset);
  } else if constexpr (is_same<Code, e4m3>) {
    // The code of NaN comes out as 480, and no other above 448. Only that overflows, and so turns to NaN.
    const Pair<Half> values = small_floats<3, 7>(__byte_perm(word, 0, 0x0100 + 0x0101 * byte));
    constexpr Pair<Half> HUGE = {two_to(EXPONENT_BIAS - 8).bits | twice(3 << (MANTISSA_BITS - 5))};
    return fma(fma(values, HUGE, ZEROS), ZEROS, values);
  } else {
    // A signed byte is its low seven bits less its top one.
    const u32 codes = __byte_perm(is_same<Code, u8> ? word ^ 0x80808080 : word, 0, 0x0100 + 0x0101 * byte);
    const Pair<Half> top = {masked_into(codes, twice(0x80), BASE)};
    const Pair<Half> values = fma(top, MINUS_ONES, {masked_into(codes, twice(0x7F), BASE)});
    return HAS_ZERO ? fma(values, ONES, group.offset) : values;
  }
}

// Returns the weights at `index` and after it. A scale of the whole output is left for the end.
template <class T>
INLINE Pair<T> weight_pair(const Chunk& span, int index, const Group& group) {
  if constexpr (is_same<Code, T> && is_same<T, Half>) {
    // A product takes its pairs from neighbouring registers. Left as loaded, they would be moved for each
    // one.
    return fma(pair_in<T>(span, index), ONES, ZEROS);
  } else if constexpr (is_same<Code, T>) {
    return pair_in<T>(span, index);
  } else {
    const Pair<Half> values = unscaled(span, index, group);
    if constexpr (is_same<T, Half> && GROUP_SIZE == 0) {
      return values;
    } else if constexpr (is_same<T, bf16> && IN_BF16) {
      constexpr bool HAS_LOWER = !is_same<Scale, bf16> && !IS_MXFP4;
      return fma(values, group.upper_scale, HAS_LOWER ? fma(values, group.lower_scale, ZEROS) : ZEROS);
    } else {
      const float scale = GROUP_SIZE ? group.scale : 1;
      return pair_of<T>(widen(values).first * scale, widen(values).second * scale);
    }
  }
}
