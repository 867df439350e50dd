// Everything that differs between instruction sets. The rest of simd/ is written in these terms.
//
// All of simd/ is in unnamed namespaces, so that the linker never takes one level's code for another's.
#pragma once

#include <cstdint>
#include <utility>

#ifdef __x86_64__
#pragma GCC diagnostic push  // GCC 12 warns of the undefined vectors in its own header
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#else
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace tpullm {
namespace {

// A tile of a product is kTileRows x kTileVectors sums, which must leave a few registers for its operands.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kTileRows = 12, kTileVectors = 2, kDirectRows = 4, kIntegerRows = 6;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileRows = 6, kTileVectors = 2, kDirectRows = 2, kIntegerRows = 4;
#elif defined(__ARM_FEATURE_MATMUL_INT8)
constexpr int kLanes = 4, kTileRows = 6, kTileVectors = 2, kDirectRows = 2, kIntegerRows = 6;
#else
constexpr int kLanes = 4, kTileRows = 6, kTileVectors = 4, kDirectRows = 2, kIntegerRows = 3;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));

// Each set gives:
//   fused           a * b + c, rounded once
//   larger, smaller the second operand if that is NaN
//   sum_of, max_of, any_of
//   widened         kLanes unsigned integers from memory
//   store_low       the low bits of each lane, which must hold a number that fits
//   shuffled        16 bytes in another order
//   looked_up       for each byte of `codes`, the byte that it names in its own 16 bytes of `table`
//   interleaved     the bytes of one half of each 16 bytes of `low` and `high`, by turns
//   codes_of        4-bit codes for the i-th vector of 64 bytes. Their high bits may be anything.
//   add_products    adds to each lane the products of four weights, which are small or unsigned bytes, with
//                   four signed bytes. `totals_of` gives the sums of up to kGroup of those products.
//                   Only VNNI and Arm's dot products take weights of more than 4 bits.
//   starting        what such a sum begins as, if it is to end up `offset` larger

#if defined(__AVX512F__)

INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE float sum_of(Floats x) { return _mm512_reduce_add_ps(x); }
INLINE float max_of(Floats x) { return _mm512_reduce_max_ps(x); }
INLINE bool any_of(Ints mask) { return _mm512_movepi32_mask(__m512i(mask)); }
INLINE Words widened(const std::uint16_t* address) {
  return Words(_mm512_cvtepu16_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(address))));
}
INLINE Words widened(const std::uint8_t* address) {
  return Words(_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(address))));
}
INLINE void store_low(std::uint16_t* address, Words x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(address), _mm512_cvtepi32_epi16(__m512i(x)));
}
INLINE void store_low(std::int8_t* address, Ints x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(address), _mm512_cvtepi32_epi8(__m512i(x)));
}
INLINE Words looked_up(Words table, Words codes) {
  return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(codes)));
}
INLINE Words interleaved(Words low, Words high, int half) {
  const __m512i a = __m512i(low), b = __m512i(high);
  return Words(half ? _mm512_unpackhi_epi8(a, b) : _mm512_unpacklo_epi8(a, b));
}
INLINE Words codes_of(const std::uint8_t* codes, int) {
  const __m512i twice = _mm512_broadcast_i64x4(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes)));
  return Words(twice) >> Words{0, 0, 0, 0, 0, 0, 0, 0, 4, 4, 4, 4, 4, 4, 4, 4};
}

#elif defined(__AVX2__)

INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE float sum_of(Floats x) {
  __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  half += _mm_movehl_ps(half, half);
  return half[0] + half[1];
}
INLINE float max_of(Floats x) {
  __m128 half = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  half = _mm_max_ps(half, _mm_movehl_ps(half, half));
  return half[0] > half[1] ? half[0] : half[1];
}
INLINE bool any_of(Ints mask) { return _mm256_movemask_ps(__m256(mask)); }
INLINE Words widened(const std::uint16_t* address) {
  return Words(_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(address))));
}
INLINE Words widened(const std::uint8_t* address) {
  return Words(_mm256_cvtepu8_epi32(_mm_loadu_si64(address)));
}
INLINE void store_low(std::uint16_t* address, Words x) {
  const __m128i low = _mm256_castsi256_si128(__m256i(x)), high = _mm256_extracti128_si256(__m256i(x), 1);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(address), _mm_packus_epi32(low, high));
}
INLINE void store_low(std::int8_t* address, Ints x) {
  const __m128i halves =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
  _mm_storeu_si64(address, _mm_packs_epi16(halves, halves));
}
INLINE Words looked_up(Words table, Words codes) {
  return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(codes)));
}
INLINE Words interleaved(Words low, Words high, int half) {
  const __m256i a = __m256i(low), b = __m256i(high);
  return Words(half ? _mm256_unpackhi_epi8(a, b) : _mm256_unpacklo_epi8(a, b));
}
INLINE Words codes_of(const std::uint8_t* codes, int i) {
  return Words(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes))) >> 4 * i;
}

#else

INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats larger(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return vminq_f32(a, b); }
INLINE float sum_of(Floats x) { return vaddvq_f32(x); }
INLINE float max_of(Floats x) { return vmaxvq_f32(x); }
INLINE bool any_of(Ints mask) { return vmaxvq_u32(Words(mask)); }
INLINE Words widened(const std::uint16_t* address) { return vmovl_u16(vld1_u16(address)); }
INLINE Words widened(const std::uint8_t* address) {
  std::uint32_t bytes;
  __builtin_memcpy(&bytes, address, 4);
  return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(bytes))));
}
INLINE void store_low(std::uint16_t* address, Words x) { vst1_u16(address, vmovn_u32(x)); }
INLINE void store_low(std::int8_t* address, Ints x) {
  const int8x8_t bytes = vmovn_s16(vcombine_s16(vmovn_s32(x), vmovn_s32(x)));
  __builtin_memcpy(address, &bytes, 4);
}
INLINE Words looked_up(Words table, Words codes) {
  return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(codes)));
}
INLINE Words interleaved(Words low, Words high, int half) {
  const uint8x16_t a = uint8x16_t(low), b = uint8x16_t(high);
  return Words(half ? vzip2q_u8(a, b) : vzip1q_u8(a, b));
}
INLINE Words codes_of(const std::uint8_t* codes, int i) {
  return Words(vld1q_u8(codes + i % 2 * 16)) >> i / 2 * 4;
}

#endif

// Swaps the odd runs of kRun lanes in `a` with the even runs in `b`.
template <int kRun, int... kLane>
INLINE void exchange(Floats& a, Floats& b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  const Floats even = __builtin_shufflevector(a, b, (kLane & kRun ? kLanes + kLane - kRun : kLane)...);
  b = __builtin_shufflevector(a, b, (kLane & kRun ? kLanes + kLane : kLane + kRun)...);
#else
  const Floats even = __builtin_shuffle(a, b, Ints{(kLane & kRun ? kLanes + kLane - kRun : kLane)...});
  b = __builtin_shuffle(a, b, Ints{(kLane & kRun ? kLanes + kLane : kLane + kRun)...});
#endif
  a = even;
}

using Bytes = std::uint8_t __attribute__((vector_size(16)));
#ifdef __x86_64__
INLINE Bytes shuffled(Bytes x, Bytes order) { return Bytes(_mm_shuffle_epi8(__m128i(x), __m128i(order))); }
#else
INLINE Bytes shuffled(Bytes x, Bytes order) { return vqtbl1q_u8(x, order); }
#endif

#if defined(__AVX512VNNI__)

constexpr bool kSignedWeights = false;
INLINE Ints add_products(Ints sums, Words weights, Words x) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(x)));
}
INLINE Ints totals_of(Ints sums) { return sums; }
INLINE std::int32_t starting(std::int32_t offset) { return offset; }

#elif defined(__x86_64__)

// The sums are kept as two 16-bit halves, which a group of 4-bit weights cannot overflow.
constexpr bool kSignedWeights = false;
INLINE Ints add_products(Ints sums, Words weights, Words x) {
#ifdef __AVX512F__
  sums = Ints(_mm512_add_epi16(__m512i(sums), _mm512_maddubs_epi16(__m512i(weights), __m512i(x))));
#else
  sums = Ints(_mm256_add_epi16(__m256i(sums), _mm256_maddubs_epi16(__m256i(weights), __m256i(x))));
#endif
  asm("" : "+v"(sums));  // or the compiler regroups the additions, and runs out of registers
  return sums;
}
#ifdef __AVX512F__
INLINE Ints totals_of(Ints sums) { return Ints(_mm512_madd_epi16(__m512i(sums), _mm512_set1_epi16(1))); }
#else
INLINE Ints totals_of(Ints sums) { return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1))); }
#endif
INLINE std::int32_t starting(std::int32_t offset) { return std::uint16_t(offset / 2) * 0x10001u; }

#else

constexpr bool kSignedWeights = true;
#ifdef __ARM_FEATURE_DOTPROD
INLINE Ints add_products(Ints sums, Words weights, Words x) {
  return vdotq_s32(sums, int8x16_t(weights), int8x16_t(x));
}
#else
INLINE Ints add_products(Ints sums, Words weights, Words x) {
  const int16x8_t low = vmull_s8(vget_low_s8(int8x16_t(weights)), vget_low_s8(int8x16_t(x)));
  return vpadalq_s16(sums, vpaddq_s16(low, vmull_high_s8(int8x16_t(weights), int8x16_t(x))));
}
#endif
INLINE Ints totals_of(Ints sums) { return sums; }
INLINE std::int32_t starting(std::int32_t offset) { return offset; }

#endif

// The sums of `add_products` for two rows. Arm's i8mm takes two steps of both in two instructions, not four.
struct RowPair {
#ifdef __ARM_FEATURE_MATMUL_INT8
  static constexpr bool kExists = true;
  Ints low, high;  // each has two outputs of one row, and then of the other

  RowPair() = default;
  INLINE RowPair(std::int32_t one, std::int32_t other) : low{one, one, other, other}, high(low) {}

  INLINE void add(Words first, Words second, const std::uint32_t* one, const std::uint32_t* other) {
    const int8x16_t x = int8x16_t(vcombine_u32(vld1_u32(one), vld1_u32(other)));
    low = vmmlaq_s32(low, x, int8x16_t(vzip1q_u32(first, second)));
    high = vmmlaq_s32(high, x, int8x16_t(vzip2q_u32(first, second)));
  }

  INLINE void split(Ints& one, Ints& other) const {
    one = Ints(vzip1q_s64(int64x2_t(low), int64x2_t(high)));
    other = Ints(vzip2q_s64(int64x2_t(low), int64x2_t(high)));
  }
#else
  static constexpr bool kExists = false;
#endif
};

// How a product takes its steps. Either way an operand is a 32-bit word: one float32, or two bfloat16.
struct Wide {
  static constexpr int kInputs = 1;
  static INLINE Floats step(Floats sums, Words a, Words b) { return fused(Floats(a), Floats(b), sums); }

  // The same, for a loop that is so short of registers that the sums must stay where they are.
  static INLINE Floats step_in_place(Floats sums, Words a, Words b) {
#ifdef __x86_64__
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
#else
    return step(sums, a, b);
#endif
  }

  // The same, with an input for all lanes that is still in memory.
  static INLINE Floats step_from(Floats sums, Words a, const std::uint32_t& b) {
#ifdef __AVX512F__
    // One instruction, where the compiler would choose two if the input is used again.
    asm("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(a), "m"(b));
    return sums;
#else
    return step(sums, a, b + Words{});
#endif
  }
};

#ifdef TPULLM_NARROW
struct Narrow {
  static constexpr int kInputs = 2;
  static INLINE Floats step(Floats sums, Words a, Words b) {
#ifdef __x86_64__
    return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
#else
    return vbfdotq_f32(sums, vreinterpretq_bf16_u32(a), vreinterpretq_bf16_u32(b));
#endif
  }
  static INLINE Floats step_in_place(Floats sums, Words a, Words b) { return step(sums, a, b); }
  static INLINE Floats step_from(Floats sums, Words a, const std::uint32_t& b) {
    return step(sums, a, b + Words{});
  }
};
#endif

}  // namespace
}  // namespace tpullm
