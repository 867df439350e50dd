// x @ weight.T for a matrix as it is stored, or for a stack of experts whose rows lie one after another.
//
// The weights are the tensor cores' left operand, so eight tokens fill a product. The order of a sum's terms
// is free, so a lane takes one chunk of neighbouring weights, its *span*, and the inputs that belong to
// those. A quad's four spans are a *slab*. Weights are dequantized in registers, to the values that the XLA
// form has.
#include "common.h"

constexpr int SPAN = 128 / BITS, SLAB = 4 * SPAN, STEP = SLABS * SLAB;
constexpr int OUT_TILE = THREADS / WARP * 16 * OUT_FRAGMENTS, ROW_FRAGMENTS = ROW_TILE / 8;
constexpr int WEIGHT_ROW_BYTES = INPUTS * BITS / 8;
constexpr int PER_X_CHUNK = 16 / sizeof(T), X_CHUNKS_PER_SPAN = SPAN / PER_X_CHUNK;
constexpr int WEIGHT_CHUNKS = 4 * SLABS, X_CHUNKS = WEIGHT_CHUNKS * X_CHUNKS_PER_SPAN;
// Two quads read at once, 64 bytes each. With an odd multiple of that between rows, they use different banks.
constexpr int WEIGHT_PITCH = 16 * WEIGHT_CHUNKS | 64, X_PITCH = 16 * X_CHUNKS | 64;
constexpr int STAGE_BYTES = OUT_TILE * WEIGHT_PITCH + ROW_TILE * X_PITCH;
static_assert(SHARED_BYTES >= STAGES * STAGE_BYTES);

struct Rows {
  int expert, first, count;
};

// Finds the rows of a thread block. Each expert's are cut into tiles, and the blocks past the last get none.
INLINE Rows rows_of(int tile, const int* counts) {
  if constexpr (!HAS_COUNTS) return {0, tile * ROW_TILE, min(ROW_TILE, ROWS - tile * ROW_TILE)};
  constexpr int PER_LANE = (EXPERTS + WARP - 1) / WARP;
  const int begin = lane_index() * PER_LANE, end = min(begin + PER_LANE, EXPERTS);
  int own_rows = 0, own_tiles = 0;
  for (int expert = begin; expert < end; ++expert) {
    own_rows += counts[expert];
    own_tiles += (counts[expert] + ROW_TILE - 1) / ROW_TILE;
  }
  int rows = own_rows, tiles = own_tiles;  // these become the sums over all lanes up to this one
  for (int distance = 1; distance < WARP; distance *= 2) {
    const int lane = max(lane_index() - distance, 0);
    const int earlier_rows = shuffle(rows, lane), earlier_tiles = shuffle(tiles, lane);
    if (lane_index() >= distance) rows += earlier_rows, tiles += earlier_tiles;
  }
  Rows found = {};
  int first_row = rows - own_rows, first_tile = tiles - own_tiles;
  for (int expert = begin; expert < end; ++expert) {
    const int offset = (tile - first_tile) * ROW_TILE, count = counts[expert];
    if (offset >= 0 && offset < count) found = {expert, first_row + offset, min(ROW_TILE, count - offset)};
    first_row += count;
    first_tile += (count + ROW_TILE - 1) / ROW_TILE;
  }
  return {sum_across<WARP>(found.expert), sum_across<WARP>(found.first), sum_across<WARP>(found.count)};
}

// The scales and zero points of one span, as they are stored. RUN weights in a row are always in one group.
struct Groups {
  Scale scales[SPAN / RUN];
  u8 zeros[SPAN / RUN];
};

// A byte in the lowest bits of this float adds itself to it, which is far faster than a conversion.
constexpr float TWO_TO_23 = 0x1p23f;
INLINE float plus_two_to_23(u32 word, int byte) {
  return __uint_as_float(__byte_perm(word, 0x4B000000, 0x7440 + byte));
}

template <class Number>
INLINE float scale_value(Number scale) {
  if constexpr (is_same<Number, u8>) {
    return __uint_as_float(u32(scale) << 23);  // MXFP4's scales are exponents
  } else {
    return widen(scale);
  }
}

INLINE float dequantize(const Chunk& span, int index, const Groups& groups) {
  const u32 word = span.words[index * BITS / 32];
  const int place = index % (32 / BITS);
  float value;
  if constexpr (is_same<Code, e4m3>) {
    value = widen(e4m3{u8(word >> 8 * place)});
  } else if constexpr (is_same<Code, i8>) {
    value = plus_two_to_23(word ^ 0x80808080, place) - (TWO_TO_23 + 128);
  } else if constexpr (is_same<Scale, u8>) {
    // The sign, the two bits of exponent and the one of mantissa are put in a float's fields.
    value = __uint_as_float(u32(int(word << (28 - 4 * place)) >> 6) & 0x81C00000) * 0x1p126f;
  } else {
    const float zero =
        HAS_ZERO ? plus_two_to_23(groups.zeros[index / RUN], 0) : TWO_TO_23 + (BITS == 4 ? 8 : 128);
    const u32 bytes = BITS == 4 ? word >> 4 * (place % 2) & 0x0F0F0F0F : word;
    value = plus_two_to_23(bytes, BITS == 4 ? place / 2 : place) - zero;
  }
  return GROUP_SIZE ? value * scale_value(groups.scales[index / RUN]) : value;
}

INLINE Pair<T> weight_pair(const Chunk& span, int index, const Groups& groups) {
  if constexpr (is_same<Code, T>) {
    return pair_in<T>(span, index);
  } else {
    return pair_of<T>(dequantize(span, index, groups), dequantize(span, index + 1, groups));
  }
}

// blockIdx.z takes a share of the inputs, and writes its own product. The caller adds those in order.
KERNEL matmul(const T* __restrict__ x, const Code* __restrict__ weight, const Scale* __restrict__ scale,
              const u8* __restrict__ zero, const T* __restrict__ bias, const int* __restrict__ counts,
              float* __restrict__ y) {
  const Rows rows = rows_of(blockIdx.x, counts);
  if (rows.count == 0) return;
  const int first_output = blockIdx.y * OUT_TILE, first_step = blockIdx.z * STEPS_PER_SPLIT;
  const int num_steps = min(STEPS_PER_SPLIT, (INPUTS + STEP - 1) / STEP - first_step);
  // A lane has two outputs of each fragment. One past the last computes the last again, and is not stored.
  auto own_output = [&](int i) { return 16 * OUT_FRAGMENTS * warp_index() + 8 * i + quad_index(); };
  auto stored_row = [&](int output) {
    return i64(rows.expert) * OUTPUTS + min(first_output + output, OUTPUTS - 1);
  };

  auto load = [&](int step, int stage) {
    u8* const weights = shared_memory() + stage * STAGE_BYTES;
    u8* const inputs = weights + OUT_TILE * WEIGHT_PITCH;
    for_each<OUT_TILE * WEIGHT_CHUNKS>([&](int i) {
      const int output = i / WEIGHT_CHUNKS, chunk = i % WEIGHT_CHUNKS;
      const u8* source = reinterpret_cast<const u8*>(weight) + stored_row(output) * WEIGHT_ROW_BYTES;
      const int offset = ((first_step + step) * WEIGHT_CHUNKS + chunk) * 16;
      copy_chunk<WEIGHT_ROW_BYTES>(weights + output * WEIGHT_PITCH + chunk * 16, source, offset, true);
    });
    for_each<ROW_TILE * X_CHUNKS>([&](int i) {
      const int row = i / X_CHUNKS, chunk = i % X_CHUNKS;
      // The chunks that a quad's members read at once are laid side by side.
      const int span = chunk / X_CHUNKS_PER_SPAN, within = chunk % X_CHUNKS_PER_SPAN;
      const int place = (span / 4 * X_CHUNKS_PER_SPAN + within) * 4 + span % 4;
      const T* source = x + i64(rows.first + min(row, rows.count - 1)) * INPUTS;
      const int offset = ((first_step + step) * X_CHUNKS + chunk) * 16;
      copy_chunk<INPUTS * sizeof(T)>(inputs + row * X_PITCH + place * 16, source, offset, row < rows.count);
    });
  };

  // Scales go straight to registers, a step before they are needed.
  Groups groups[SLABS][2 * OUT_FRAGMENTS] = {}, next_groups[SLABS][2 * OUT_FRAGMENTS] = {};
  auto load_groups = [&](int step) {
    if constexpr (GROUP_SIZE > 0) {
#pragma unroll
      for (int n = 0; n < SLABS * 2 * OUT_FRAGMENTS * (SPAN / RUN); ++n) {
        const int slab = n % SLABS, i = n / SLABS % (2 * OUT_FRAGMENTS),
                  run = n / (SLABS * 2 * OUT_FRAGMENTS);
        const int input = (first_step + step) * STEP + slab * SLAB + quad_member() * SPAN + run * RUN;
        const i64 group =
            stored_row(own_output(i)) * NUM_GROUPS + min(input, INPUTS - 1) / max(GROUP_SIZE, 1);
        next_groups[slab][i].scales[run] = scale[group];
        if constexpr (HAS_ZERO) next_groups[slab][i].zeros[run] = zero[group];
      }
    }
  };

  float sums[OUT_FRAGMENTS][ROW_FRAGMENTS][4] = {};
  auto compute = [&](int step, int stage) {
    const u8* const weights = shared_memory() + stage * STAGE_BYTES + 16 * quad_member();
    const u8* const inputs = weights + OUT_TILE * WEIGHT_PITCH + quad_index() * X_PITCH;
#pragma unroll
    for (int n = 0; n < SLABS * 2 * OUT_FRAGMENTS; ++n)
      groups[n % SLABS][n / SLABS] = next_groups[n % SLABS][n / SLABS];
    load_groups(step + 1);
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      Chunk spans[2 * OUT_FRAGMENTS];
#pragma unroll
      for (int i = 0; i < 2 * OUT_FRAGMENTS; ++i) {
        spans[i] = *reinterpret_cast<const Chunk*>(weights + own_output(i) * WEIGHT_PITCH + 64 * slab);
      }
#pragma unroll
      for (int chunk = 0; chunk < X_CHUNKS_PER_SPAN; ++chunk) {
        constexpr int PRODUCTS = PER_X_CHUNK / 4;  // each takes four inputs from every lane
        Pair<T> left[PRODUCTS][OUT_FRAGMENTS][4];
#pragma unroll
        for (int n = 0; n < PRODUCTS * OUT_FRAGMENTS * 4; ++n) {
          const int pair = n % 4, fragment = n / 4 % OUT_FRAGMENTS, product = n / (4 * OUT_FRAGMENTS);
          const int i = 2 * fragment + pair % 2, index = chunk * PER_X_CHUNK + 4 * product + 2 * (pair / 2);
          left[product][fragment][pair] = weight_pair(spans[i], index, groups[slab][i]);
        }
#pragma unroll
        for (int row = 0; row < ROW_TILE; row += 8) {
          const u8* source = inputs + row * X_PITCH + 64 * (slab * X_CHUNKS_PER_SPAN + chunk);
          const Chunk right = *reinterpret_cast<const Chunk*>(source);
#pragma unroll
          for (int n = 0; n < PRODUCTS * OUT_FRAGMENTS; ++n) {
            const int fragment = n % OUT_FRAGMENTS, product = n / OUT_FRAGMENTS;
            const Pair<T> first = pair_in<T>(right, 4 * product), second = pair_in<T>(right, 4 * product + 2);
            mma(sums[fragment][row / 8], left[product][fragment], first, second);
          }
        }
      }
    }
  };
  load_groups(0);
  pipeline<STAGES>(num_steps, load, compute);

#pragma unroll
  for (int i = 0; i < 2 * OUT_FRAGMENTS; ++i) {
    const int output = first_output + own_output(i);
    if (output >= OUTPUTS) continue;
    const float factor = HAS_SCALE && GROUP_SIZE == 0 ? scale_value(scale[stored_row(own_output(i))]) : 1;
    const float offset = HAS_BIAS && blockIdx.z == 0 ? widen(bias[stored_row(own_output(i))]) : 0;
#pragma unroll
    for (int n = 0; n < 2 * ROW_FRAGMENTS; ++n) {
      const int row = 8 * (n / 2) + 2 * quad_member() + n % 2;
      const float sum = sums[i / 2][n / 2][2 * (i % 2) + n % 2];
      if (row < rows.count)
        y[(i64(blockIdx.z) * ROWS + rows.first + row) * OUTPUTS + output] = sum * factor + offset;
    }
  }
}
