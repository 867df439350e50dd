// What the kernels share: conversions, sums over a warp, tensor cores' fragments, and copies to shared
// memory.
#pragma once

#ifdef EMULATED
#include "emulated.h"
#else
#include "instructions.h"
#endif

#define MINUS_INFINITY (__uint_as_float(0xFF800000))

INLINE int lane_index() { return threadIdx.x % WARP; }
INLINE int warp_index() { return threadIdx.x / WARP; }

// ---- Conversions

INLINE float widen(float x) { return x; }
INLINE float widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }

INLINE float widen(e4m3 x) {
#if CAPABILITY >= 89 && !defined(EMULATED)
  return widen(f16{u16(e4m3_pair_to_f16(x.bits))});
#else
  // Its fields are put in those of a float, whose exponent has a bias that is 120 larger.
  const float value = __uint_as_float(u32(int(u32(x.bits) << 24) >> 4) & 0x87F00000) * 0x1p120f;
  return (x.bits & 0x7F) == 0x7F ? __uint_as_float(0x7FC00000) : value;
#endif
}

#if CAPABILITY < 80 || defined(EMULATED)
INLINE u32 round_to_bf16(float x) {
  const u32 bits = __float_as_uint(x);
  return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

INLINE u32 pack_bf16(float low, float high) { return round_to_bf16(low) | round_to_bf16(high) << 16; }
#endif

// Two neighbours along the axis that a product sums over, as a tensor core takes them.
template <class T>
struct Pair {
  u32 bits;
};
template <>
struct Pair<float> {
  float first, second;
};

template <class T>
INLINE Pair<T> pair_of(float first, float second) {
  if constexpr (is_same<T, float>) {
    return {first, second};
  } else {
    return {is_same<T, f16> ? pack_f16(first, second) : pack_bf16(first, second)};
  }
}

template <class T>
INLINE Pair<float> widen(Pair<T> pair) {
  if constexpr (is_same<T, float>) {
    return pair;
  } else {
    return {widen(T{u16(pair.bits)}), widen(T{u16(pair.bits >> 16)})};
  }
}

template <class T>
INLINE T narrow(float x) {
  if constexpr (is_same<T, float>) {
    return x;
  } else {
    return {u16(pair_of<T>(x, 0).bits)};
  }
}

// The pair that starts at this element of a chunk of T.
template <class T>
INLINE Pair<T> pair_in(const Chunk& chunk, int element) {
  if constexpr (is_same<T, float>) {
    return {__uint_as_float(chunk.words[element]), __uint_as_float(chunk.words[element + 1])};
  } else {
    return {chunk.words[element / 2]};
  }
}

// ---- Across a warp. Every lane must take part.

INLINE float shuffle(float x, int lane) { return __uint_as_float(shuffle_bits(__float_as_uint(x), lane)); }
INLINE int shuffle(int x, int lane) { return int(shuffle_bits(u32(x), lane)); }

template <class T>
INLINE Pair<T> shuffle(Pair<T> pair, int lane) {
  if constexpr (is_same<T, float>) {
    return {shuffle(pair.first, lane), shuffle(pair.second, lane)};
  } else {
    return {shuffle_bits(pair.bits, lane)};
  }
}

// Each run of LANES lanes gets its own sum, with the same bits in every lane.
template <int LANES, class Number>
INLINE Number sum_across(Number x) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) x += shuffle(x, lane_index() ^ distance);
  return x;
}

template <int LANES>
INLINE float max_across(float x) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) x = fmaxf(x, shuffle(x, lane_index() ^ distance));
  return x;
}

// ---- Fragments. A warp is eight quads of four lanes, and member m of quad q holds:
//
//   of a 16 x 16 left operand, in pair i:   row q + 8 (i % 2), columns 2m + 8 (i / 2) and the next;
//   of a 16 x 8 right operand, in pair i:   rows 2m + 8i and the next, column q;
//   of their 16 x 8 product, in number i:   row q + 8 (i / 2), column 2m + i % 2.

INLINE int quad_index() { return lane_index() / 4; }
INLINE int quad_member() { return lane_index() % 4; }

template <class T>
INLINE float dot_plus(Pair<T> left, Pair<T> right, float sum) {
  const Pair<float> a = widen(left), b = widen(right);
  return sum + a.first * b.first + a.second * b.second;
}

// c += a x b. No tensor core multiplies float32 exactly, and a T4's lack bfloat16, so those go by shuffles.
template <class T>
INLINE void mma(float (&c)[4], const Pair<T> (&a)[4], Pair<T> b0, Pair<T> b1) {
  if constexpr (CAPABILITY >= 80 && !is_same<T, float>) {
#if CAPABILITY >= 80
    mma_k16<T>(c, a[0].bits, a[1].bits, a[2].bits, a[3].bits, b0.bits, b1.bits);
#endif
  } else if constexpr (is_same<T, f16>) {
    mma_f16_k8(c, a[0].bits, a[1].bits, b0.bits);
    mma_f16_k8(c, a[2].bits, a[3].bits, b1.bits);
  } else {
#pragma unroll 1
    for (int member = 0; member < 4; ++member) {
      Pair<T> left[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) left[i] = shuffle(a[i], 4 * quad_index() + member);
#pragma unroll
      for (int column = 0; column < 2; ++column) {
        const int owner = 4 * (2 * quad_member() + column) + member;
        const Pair<T> upper = shuffle(b0, owner), lower = shuffle(b1, owner);
        c[column] = dot_plus(left[2], lower, dot_plus(left[0], upper, c[column]));
        c[2 + column] = dot_plus(left[3], lower, dot_plus(left[1], upper, c[2 + column]));
      }
    }
  }
}

// Loads 16 x 16 numbers from shared memory as a left operand. TRANSPOSED transposes each of its quarters.
template <bool TRANSPOSED, int PITCH, class T, class Stored>
INLINE void load_square(Pair<T> (&pairs)[4], const Stored* corner) {
  constexpr int STRIDE = PITCH / sizeof(Stored);
  if constexpr (is_same<T, Stored> && sizeof(T) == 2) {
    u32 bits[4];
    load_matrices<TRANSPOSED>(bits, corner + lane_index() % 16 * STRIDE + lane_index() / 16 * 8);
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = {bits[i]};
  } else {
    const int row = TRANSPOSED ? 2 * quad_member() : quad_index();
    const int column = TRANSPOSED ? quad_index() : 2 * quad_member();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Stored* first = corner + (row + 8 * (i % 2)) * STRIDE + column + 8 * (i / 2);
      pairs[i] = pair_of<T>(widen(first[0]), widen(first[TRANSPOSED ? STRIDE : 1]));
    }
  }
}

// ---- Copies to shared memory

// Copies the chunk at `offset` of a row. What lies past the row's end, or is not `real`, becomes zeros.
template <int ROW_BYTES>
INLINE void copy_chunk(u8* target, const void* row, int offset, bool real) {
  const u8* source = static_cast<const u8*>(row);
  if constexpr (ROW_BYTES % sizeof(Chunk) != 0) {
#pragma unroll 1
    for (int i = 0; i < 16; ++i) target[i] = real && offset + i < ROW_BYTES ? source[offset + i] : 0;
  } else {
    real = real && offset < ROW_BYTES;
#if CAPABILITY >= 80
    copy_async(target, real ? source + offset : source, real);
#else
    Chunk chunk = {};
    if (real) chunk = *reinterpret_cast<const Chunk*>(source + offset);
    *reinterpret_cast<Chunk*>(target) = chunk;
#endif
  }
}

// Shares out COUNT jobs among the block's threads.
template <int COUNT, class Job>
INLINE void for_each(Job job) {
#pragma unroll 8
  for (int first = 0; first < COUNT; first += THREADS) {
    const int index = first + threadIdx.x;
    if (COUNT % THREADS == 0 || index < COUNT) job(index);
  }
}

// Calls load(step, stage) and later compute(step, stage), with the loads of STAGES steps under way at once.
template <int STAGES, class Load, class Compute>
INLINE void pipeline(int num_steps, Load load, Compute compute) {
#pragma unroll 1
  for (int ahead = 0; ahead < num_steps + STAGES - 1; ++ahead) {
    if (ahead < num_steps) load(ahead, ahead % STAGES);
    const int step = ahead - (STAGES - 1);
#if CAPABILITY >= 80
    commit_copies();
    await_copies<STAGES - 1>();
#endif
    if (step < 0) continue;
    __syncthreads();  // every thread's part of this stage has arrived
    compute(step, step % STAGES);
    __syncthreads();  // nobody reads the stage any more
  }
}
