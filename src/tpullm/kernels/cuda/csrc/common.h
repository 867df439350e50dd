// What the kernels share: conversions, sums over a warp, tensor cores' fragments, and copies to shared
// memory.
#pragma once

#ifdef EMULATED
#include "emulated.h"
#else
#include "instructions.h"
#endif

#define MINUS_INFINITY (__uint_as_float(0xFF800000))
constexpr float LOG2_E = 1.4426950408889634f;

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

// a x b + c, for two 16-bit numbers at once.
template <class T>
INLINE Pair<T> fma(Pair<T> a, Pair<T> b, Pair<T> c) {
#ifdef EMULATED
  const Pair<float> x = widen(a), y = widen(b), z = widen(c);
  return pair_of<T>(x.first * y.first + z.first, x.second * y.second + z.second);  // the products are exact
#else
  return {fma_bits<T>(a.bits, b.bits, c.bits)};
#endif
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

// Two products side by side have the layout of a left operand, so they stay in their registers.
template <class T>
INLINE void as_left_operand(Pair<T> (&pairs)[4], const float (&left)[4], const float (&right)[4]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    pairs[half] = pair_of<T>(left[2 * half], left[2 * half + 1]);
    pairs[2 + half] = pair_of<T>(right[2 * half], right[2 * half + 1]);
  }
}

// A step of a running softmax, for one of a lane's two rows. Scores are in units of log 2, and become
// weights.
constexpr float NO_PEAK = -1e30f;  // -infinity would make NaN
template <int SCORES, int SUMS>
INLINE void exponentiate(float (&scores)[SCORES][4], int half, float& peak, float& total,
                         float (&sums)[SUMS][4]) {
  const float old_peak = peak;
#pragma unroll
  for (int i = 0; i < 2 * SCORES; ++i) peak = fmaxf(peak, scores[i / 2][2 * half + i % 2]);
  peak = max_across<4>(peak);
  const float rescale = power_of_two(old_peak - peak);
  total *= rescale;
#pragma unroll
  for (int i = 0; i < 2 * SCORES; ++i) {
    float& score = scores[i / 2][2 * half + i % 2];
    score = power_of_two(score - peak);
    total += score;
  }
#pragma unroll
  for (int i = 0; i < 2 * SUMS; ++i) sums[i / 2][2 * half + i % 2] *= rescale;
}

// Rows of BYTES bytes in shared memory, laid out so that one chunk of eight rows lies in different banks.
template <int BYTES>
struct Table {
  // A copy from global memory is split up if its 128 bytes straddle two lines here. So whole lines get no
  // padding, and their chunks are shuffled instead.
  static constexpr bool IS_SHUFFLED = BYTES % 128 == 0;
  static constexpr int PITCH = IS_SHUFFLED ? BYTES : BYTES + 16;
  u8* start;

  MEMBER u8* at(u32 row, u32 offset) const {
    if constexpr (IS_SHUFFLED) offset ^= row % 8 * 16;
    return start + row * PITCH + offset;
  }
  // `row` is a multiple of eight.
  MEMBER Table from(int row) const { return {start + row * PITCH}; }
};

// Loads the first 16 rows' numbers from `first` to `first + 15` as a left operand. TRANSPOSED transposes each
// of its quarters.
template <bool TRANSPOSED, class Stored, class T, int BYTES>
INLINE void load_square(Pair<T> (&pairs)[4], Table<BYTES> table, int first) {
  auto at = [&](int row, int column) {
    // Whole lines are added last, so that they become constants in the instructions.
    const u32 offset = first * sizeof(Stored), line = offset / 128 * 128;
    return reinterpret_cast<const Stored*>(table.at(row, offset - line + column * sizeof(Stored)) + line);
  };
  if constexpr (is_same<T, Stored> && sizeof(T) == 2) {
    u32 bits[4];
    load_matrices<TRANSPOSED>(bits, at(lane_index() % 16, lane_index() / 16 * 8));
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = {bits[i]};
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = (TRANSPOSED ? 2 * quad_member() : quad_index()) + 8 * (i % 2);
      const int column = (TRANSPOSED ? quad_index() : 2 * quad_member()) + 8 * (i / 2);
      pairs[i] =
          pair_of<T>(widen(*at(row, column)), widen(TRANSPOSED ? *at(row + 1, column) : at(row, column)[1]));
    }
  }
}

// ---- Copies to shared memory

// Copies the chunk at `offset` of a row. What lies past the row's end, or is not `real`, becomes zeros and is
// not read. The caller's offsets stay below REACH.
template <int ROW_BYTES, int REACH>
INLINE void copy_chunk(u8* target, const void* row, int offset, bool real) {
  const u8* source = static_cast<const u8*>(row);
  if constexpr (ROW_BYTES % sizeof(Chunk) != 0) {
#pragma unroll 1
    for (int i = 0; i < 16; ++i) target[i] = real && offset + i < ROW_BYTES ? source[offset + i] : 0;
  } else {
    real = real && (REACH <= ROW_BYTES || offset < ROW_BYTES);
#if CAPABILITY >= 80
    copy_async(target, source + offset, real);
#else
    Chunk chunk = {};
    if (real) chunk = *reinterpret_cast<const Chunk*>(source + offset);
    *reinterpret_cast<Chunk*>(target) = chunk;
#endif
  }
}

// Neighbouring threads copy a row 128 bytes at a time, and each has its own chunk of those.
constexpr int COPY_LANES = 8;
INLINE int own_chunk_offset() { return 16 * (threadIdx.x % COPY_LANES); }

// The thread's first chunk goes to `target`.
template <int BYTES>
INLINE void copy_row(u8* target, const void* row, bool real) {
#pragma unroll
  for (int line = 0; line < BYTES; line += 128) {
    const int offset = line + own_chunk_offset();
    if (BYTES % 128 == 0 || offset < BYTES) copy_chunk<BYTES, BYTES>(target + line, row, offset, real);
  }
}

// Shares out the cells of a table. A thread keeps its column, so its addresses differ by constants.
template <int HEIGHT, int BREADTH, class Job>
INLINE void for_each(Job job) {
  static_assert(THREADS % BREADTH == 0);
#pragma unroll
  for (int first = 0; first < HEIGHT; first += THREADS / BREADTH) {
    const int row = first + threadIdx.x / BREADTH;
    if (HEIGHT % (THREADS / BREADTH) == 0 || row < HEIGHT) job(row, threadIdx.x % BREADTH);
  }
}

// Waits until all of the block's groups of copies have landed, but for the latest PENDING.
template <int PENDING>
INLINE void await_block() {
#if CAPABILITY >= 80
  await_copies<PENDING>();
#endif
  __syncthreads();  // every thread's copies have landed, and every thread has finished its last step
}

// Calls load(step, stage) and later compute(step, stage), while the loads of the other stages are under way.
template <int STAGES, class Load, class Compute>
INLINE void pipeline(int num_steps, Load load, Compute compute) {
  constexpr int AHEAD = STAGES - 1;
#pragma unroll 1
  for (int step = -AHEAD; step < num_steps; ++step) {
    if (step >= 0) await_block<AHEAD ? AHEAD - 1 : 0>();
    if (step + AHEAD < num_steps) load(step + AHEAD, u32(step + AHEAD) % STAGES);
#if CAPABILITY >= 80
    commit_copies();
#endif
    if constexpr (AHEAD == 0) await_block<0>();
    if (step >= 0) compute(step, u32(step) % STAGES);
  }
}
