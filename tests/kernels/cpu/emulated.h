// Lets a CPU with plain AVX-512 run the VNNI and BF16 levels: their one instruction each is spelt out.
#pragma once

#define __builtin_cpu_supports(feature) true

#ifdef __AVX512F__
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop

__attribute__((noinline, unused)) static __m512i emulated_dpbusd(__m512i sums, __m512i a, __m512i b) {
  __v16si result = __v16si(sums);
  for (int i = 0; i < 64; ++i) result[i / 4] += __v64qu(a)[i] * static_cast<signed char>(__v64qu(b)[i]);
  return __m512i(result);
}

__attribute__((noinline, unused)) static __m512 emulated_dpbf16(__m512 sums, __v16su a, __v16su b) {
  sums = _mm512_fmadd_ps(__m512(a & 0xffff0000), __m512(b & 0xffff0000), sums);
  return _mm512_fmadd_ps(__m512(a << 16), __m512(b << 16), sums);
}

#define _mm512_dpbusd_epi32 emulated_dpbusd
#define _mm512_dpbf16_ps(sums, a, b) emulated_dpbf16(sums, __v16su(a), __v16su(b))
#endif
