// The twins of instructions.h, and of what CUDA builds in, for a CPU.
#pragma once

#include "emulator.h"

#define KERNEL static void
#define INLINE static inline
#define MEMBER
#define threadIdx (emulator::thread_index())
#define blockIdx (emulator::block_index())

// <math.h> would take longer to compile than a kernel does.
extern "C" {
float expf(float), exp2f(float), logf(float), log1pf(float), sqrtf(float), tanhf(float), fmaxf(float, float),
    fminf(float, float);
}

using emulator::commit_copies, emulator::copy_async, emulator::shared_memory, emulator::WarpOperation;

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }
INLINE float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
INLINE u32 __float_as_uint(float x) { return __builtin_bit_cast(u32, x); }
INLINE float __fdividef(float a, float b) { return a / b; }
INLINE void __syncthreads() { emulator::synchronize(); }

INLINE u32 __byte_perm(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i) {
    const int byte = selector >> 4 * i & 7;
    result |= ((byte < 4 ? low : high) >> 8 * (byte % 4) & 0xFF) << 8 * i;
  }
  return result;
}

INLINE u32 shuffle_bits(u32 bits, int lane) {
  u32 result;
  emulator::with_warp(WarpOperation::shuffle, {{bits, u32(lane)}, nullptr, &result});
  return result;
}

INLINE float widen(f16 x) { return emulator::widen_f16(x.bits); }

INLINE u32 pack_f16(float low, float high) {
  return emulator::round_to_f16(low) | u32(emulator::round_to_f16(high)) << 16;
}

INLINE u32 masked_into(u32 bits, u32 mask, u32 others) { return (bits & mask) | others; }
INLINE float power_of_two(float x) { return x < -126 ? 0 : exp2f(x); }

template <bool TRANSPOSED>
INLINE void load_matrices(u32 (&pairs)[4], const void* row) {
  const auto operation = TRANSPOSED ? WarpOperation::load_transposed : WarpOperation::load_matrices;
  emulator::with_warp(operation, {{}, row, pairs});
}

INLINE void mma_f16_k8(float (&c)[4], u32 a0, u32 a1, u32 b) {
  emulator::with_warp(WarpOperation::mma_f16, {{a0, a1, 0, 0, b, 0}, nullptr, c});
}

template <class T>
INLINE void mma_k16(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  const auto operation = is_same<T, bf16> ? WarpOperation::mma_bf16 : WarpOperation::mma_f16;
  emulator::with_warp(operation, {{a0, a1, a2, a3, b0, b1}, nullptr, c});
}

template <int PENDING>
INLINE void await_copies() {
  emulator::await_copies(PENDING);
}
