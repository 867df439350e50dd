// Every instruction that the kernels ask a card for by name. emulated.h has a twin of each.
#pragma once

#include "numbers.h"

// Unless it is told how many blocks on an SM will do, ptxas spills a few registers to fit one more.
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void
#define INLINE __device__ __forceinline__
#define MEMBER INLINE

INLINE u8* shared_memory() {
  extern __shared__ __align__(128) Chunk chunks[];
  return reinterpret_cast<u8*>(chunks);
}

INLINE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

INLINE u32 shuffle_bits(u32 bits, int lane) { return __shfl_sync(0xFFFFFFFF, bits, lane); }

INLINE float widen(f16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

INLINE u32 pack_f16(float low, float high) {
  u32 pair;
  asm("{ .reg .f16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high}; }"
      : "=r"(pair)
      : "f"(low), "f"(high));
  return pair;
}

// a x b + c for two 16-bit numbers at once, rounded once.
template <class T>
INLINE u32 fma_bits(u32 a, u32 b, u32 c) {
  u32 pair;
  if constexpr (is_same<T, bf16>) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  }
  return pair;
}

// (bits & mask) | others. The compiler would take two instructions for two constants.
INLINE u32 masked_into(u32 bits, u32 mask, u32 others) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(bits), "r"(mask), "r"(others));
  return result;
}

// One instruction, where exp2f takes four to keep subnormal results.
INLINE float power_of_two(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// Loads four 8 x 8 matrices of 16-bit numbers. Lane 8i + r gives the address of row r of matrix i.
template <bool TRANSPOSED>
INLINE void load_matrices(u32 (&pairs)[4], const void* row) {
  if constexpr (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

INLINE void mma_f16_k8(float (&c)[4], u32 a0, u32 a1, u32 b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(b));
}

#if CAPABILITY >= 80

INLINE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <class T>
INLINE void mma_k16(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  if constexpr (is_same<T, bf16>) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
  }
}

// Starts to copy a chunk to shared memory. Unless it is `real`, nothing is read and zeros are written.
INLINE void copy_async(void* target, const void* source, bool real) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(target)), "l"(__cvta_generic_to_global(source)), "r"(real ? 16 : 0));
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;"); }

// Waits for all of this thread's groups of copies but the latest PENDING.
template <int PENDING>
INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}

#endif

#if CAPABILITY >= 89

INLINE u32 e4m3_pair_to_f16(u16 codes) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}

#endif
