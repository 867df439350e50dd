// Loads, stores and elementary functions of vectors.
#pragma once

#include "../jobs.h"
#include "../pool.h"
#include "isa.h"

namespace tpullm {
namespace {

using Word = std::uint32_t;
using Bfloat = std::uint16_t;
using Fp8 = std::uint8_t;

constexpr float kInfinity = __builtin_inff(), kLog2E = 1.44269504f;

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Words splat(Word x) { return x + Words{}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats magnitude(Floats x) { return Floats(Words(x) & 0x7fffffff); }

INLINE Ints lane_numbers() {
  Ints numbers{};
  UNROLL for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// A float of few bits with no infinity, from the top of each word.
template <int kExponentBits, int kFractionBits>
INLINE Floats small_float(Words top) {
  constexpr Word kFields = ((1u << (kExponentBits + kFractionBits)) - 1) << (23 - kFractionBits);
  constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  const Floats normal = Floats((top >> (8 - kExponentBits) & kFields) + ((127 - kBias) << 23));
  // With an exponent of 0 there is no leading 1, and only then is the second value the smaller.
  const Floats size = smaller(normal, fused(normal, splat(2.f), splat(-2.f / (1 << kBias))));
  return Floats(Words(size) | (top & 0x80000000));
}

INLINE Floats from_fp8(Words top) {
  return (top & 0x7f000000) == 0x7f000000 ? splat(__builtin_nanf("")) : small_float<4, 3>(top);
}

INLINE Words load_words(const Word* address) {
  Words words;
  __builtin_memcpy(&words, address, sizeof words);
  return words;
}
INLINE Floats load(const float* address) {
  return Floats(load_words(reinterpret_cast<const Word*>(address)));
}
INLINE Floats load(const Bfloat* address) { return Floats(widened(address) << 16); }
INLINE Floats load(const Fp8* address) { return from_fp8(widened(address) << 24); }

template <class Item>
__attribute__((noinline)) Floats load_few(const Item* address, Size count) {
  Item items[kLanes] = {};
  __builtin_memcpy(items, address, count * sizeof(Item));
  return load(items);
}

// Only `count` items exist from `address` on. The lanes past them are zero.
template <class Item>
INLINE Floats load(const Item* address, Size count) {
  return count >= kLanes ? load(address) : count > 0 ? load_few(address, count) : Floats{};
}

INLINE Floats load(const Array& array, Size index, Size count) {
  return array.dtype == Dtype::kFloat32 ? load(array.as<float>() + index, count)
                                        : load(array.as<Bfloat>() + index, count);
}

// In the top half of each word, rounded to even.
INLINE Words rounded_to_bfloat(Floats x) {
  const Words bits = Words(x);
  return x == x ? bits + 0x7fff + (bits >> 16 & 1) : splat(0x7fc00000u);
}

INLINE void store(Word* address, Words words) { __builtin_memcpy(address, &words, sizeof words); }
INLINE void store(float* address, Floats x) { __builtin_memcpy(address, &x, sizeof x); }
INLINE void store(Bfloat* address, Floats x) { store_low(address, rounded_to_bfloat(x) >> 16); }

template <class Item>
__attribute__((noinline)) void store_few(Item* address, Floats x, Size count) {
  Item items[kLanes];
  store(items, x);
  __builtin_memcpy(address, items, count * sizeof(Item));
}

template <class Item>
INLINE void store(Item* address, Floats x, Size count) {
  if (count >= kLanes) return store(address, x);
  if (count > 0) store_few(address, x, count);
}

INLINE void store(const Array& array, Size index, Floats x, Size count) {
  if (array.dtype == Dtype::kFloat32) return store(array.as<float>() + index, x, count);
  store(array.as<Bfloat>() + index, x, count);
}

// Adding this leaves a number of moderate size rounded to an integer, in the low bits.
constexpr float kRounder = 0x1.8p23f;

// For x below 128. It is exactly 0 from -127 down, and exactly 1 at 0.
INLINE Floats power_of_two(Floats x) {
  x = larger(splat(-127.f), x);
  const Floats whole = x + (kRounder + 127), rest = x - (whole - (kRounder + 127));
  Floats series = splat(1.54035304e-4f);  // Taylor's, whose error is a float's own within a half of 0
  UNROLL for (const float term :
              {1.33335581e-3f, 9.61812911e-3f, 5.55041087e-2f, .240226507f, .693147181f, 1.f}) {
    series = fused(series, rest, splat(term));
  }
  return series * Floats(Words(whole) << 23);
}

INLINE Floats exponential(Floats x) { return power_of_two(smaller(splat(127.f), x * kLog2E)); }
INLINE Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }
INLINE Floats hyperbolic_tangent(Floats x) { return 2 * sigmoid(2 * x) - 1; }

// log(1 + e^x). With t = e^-|x|, log(1 + t) is twice the inverse hyperbolic tangent of t / (2 + t).
INLINE Floats softplus(Floats x) {
  const Floats t = exponential(-magnitude(x)), z = t / (2 + t);
  Floats series{};
  UNROLL for (int power = 15; power > 0; power -= 2) series = fused(series, z * z, splat(2.f / power));
  return fused(series, z, larger(Floats{}, x));
}

// The normal distribution's, by formula 7.1.26 of Abramowitz and Stegun.
INLINE Floats cumulative_normal(Floats x) {
  const Floats t = 1 / (1 + (.3275911f * .707106781f) * magnitude(x));
  Floats series = splat(1.061405429f);
  UNROLL for (const float term : {-1.453152027f, 1.421413741f, -.284496736f, .254829592f}) {
    series = fused(series, t, splat(term));
  }
  const Floats tail = .5f * series * t * exponential(-.5f * x * x);
  return x < 0 ? tail : 1 - tail;
}

INLINE Floats activated(Floats x, Activation activation) {
  switch (activation) {
    case Activation::kSilu:
      return x / (1 + exponential(-x));
    case Activation::kRelu:
      return larger(Floats{}, x);
    case Activation::kReluSquared:
      return larger(Floats{}, x) * larger(Floats{}, x);
    case Activation::kGelu:
      return x * cumulative_normal(x);
    case Activation::kGeluTanh:
      return x * sigmoid(1.59576912f * (x + .044715f * x * x * x));
    default:
      return x;
  }
}

}  // namespace
}  // namespace tpullm
