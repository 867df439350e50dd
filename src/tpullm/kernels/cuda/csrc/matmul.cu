// x @ weight.T for a matrix as it is stored, or for a stack of experts whose rows lie one after another.
//
// The weights are the tensor cores' left operand, so eight tokens fill a product. The order of a sum's terms
// is free, so a lane takes one chunk of neighbouring weights, its *span*, and the inputs that belong to
// those. A quad's four spans are a *slab*. Weights are dequantized in registers.
#include "dequantize.h"

constexpr int SPAN = 128 / BITS, SLAB = 4 * SPAN, STEP = SLABS * SLAB;
constexpr int OUT_TILE = THREADS / WARP * 16 * OUT_FRAGMENTS, ROW_FRAGMENTS = ROW_TILE / 8;
constexpr int STEPS = (INPUTS + STEP - 1) / STEP;
constexpr int WEIGHT_ROW_BYTES = INPUTS * BITS / 8;
constexpr int PER_X_CHUNK = 16 / sizeof(T), X_CHUNKS_PER_SPAN = SPAN / PER_X_CHUNK;
constexpr int WEIGHT_CHUNKS = 4 * SLABS, X_CHUNKS = WEIGHT_CHUNKS * X_CHUNKS_PER_SPAN;
constexpr int WEIGHT_PITCH = 16 * WEIGHT_CHUNKS, X_PITCH = 16 * X_CHUNKS;
constexpr int STAGE_BYTES = OUT_TILE * WEIGHT_PITCH + ROW_TILE * X_PITCH;
static_assert(SHARED_BYTES >= STAGES * STAGE_BYTES);

// Where a row's chunk lies in shared memory. Two quads read at once, and this gives their eight chunks banks
// of their own. A chunk stays within its 128 bytes, or the copy from global memory would be split up.
template <int CHUNKS, int PER_SPAN>
INLINE int offset_of(u32 row, u32 chunk) {
  if constexpr (PER_SPAN > 1) chunk ^= row % 2 + chunk / 8 % 4 * 2;
  if constexpr (PER_SPAN == 1 && CHUNKS >= 8) chunk ^= row % 2 * 4;
  return 16 * (row * CHUNKS + chunk);
}

INLINE int weight_offset(int output, int chunk) { return offset_of<WEIGHT_CHUNKS, 1>(output, chunk); }
INLINE int x_offset(int row, int chunk) { return offset_of<X_CHUNKS, X_CHUNKS_PER_SPAN>(row, chunk); }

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

// blockIdx.z takes a share of the inputs, and writes its own product. The caller adds those in order.
KERNEL matmul(const T* __restrict__ x, const Code* __restrict__ weight, const Scale* __restrict__ scale,
              const u8* __restrict__ zero, const T* __restrict__ bias, const int* __restrict__ counts,
              float* __restrict__ y) {
  // Blocks that run together should share what is too large for the cache: the weights, or the experts' rows.
  const Rows rows = rows_of(HAS_COUNTS ? blockIdx.y : blockIdx.x, counts);
  if (rows.count == 0) return;
  const int first_output = (HAS_COUNTS ? blockIdx.x : blockIdx.y) * OUT_TILE,
            first_step = blockIdx.z * STEPS_PER_SPLIT;
  const int num_steps = min(STEPS_PER_SPLIT, STEPS - first_step);
  // A lane has two outputs of each fragment. One past the last computes the last again, and is not stored.
  auto own_output = [&](int i) { return 16 * OUT_FRAGMENTS * warp_index() + 8 * i + quad_index(); };
  auto stored_row = [&](int output) {
    const int last = OUTPUTS - 1 - first_output;
    return i64(rows.expert) * OUTPUTS + first_output + (OUTPUTS % OUT_TILE ? min(output, last) : output);
  };

  auto load = [&](int step, int stage) {
    u8* const weights = shared_memory() + stage * STAGE_BYTES;
    u8* const inputs = weights + OUT_TILE * WEIGHT_PITCH;
    for_each<OUT_TILE, WEIGHT_CHUNKS>([&](int output, int chunk) {
      const u8* source = reinterpret_cast<const u8*>(weight) + stored_row(output) * WEIGHT_ROW_BYTES;
      const int offset = ((first_step + step) * WEIGHT_CHUNKS + chunk) * 16;
      u8* target = weights + weight_offset(output, chunk);
      copy_chunk<WEIGHT_ROW_BYTES, STEPS * WEIGHT_CHUNKS * 16>(target, source, offset, true);
    });
    for_each<ROW_TILE, X_CHUNKS>([&](int row, int chunk) {
      const T* source = x + (i64(rows.first) + row) * INPUTS;
      const int offset = ((first_step + step) * X_CHUNKS + chunk) * 16;
      u8* target = inputs + x_offset(row, chunk);
      copy_chunk<INPUTS * sizeof(T), STEPS * X_CHUNKS * 16>(target, source, offset, row < rows.count);
    });
  };

  // Scales go straight to registers, a step before they are needed. RUN weights in a row share a group.
  constexpr int RUNS = SPAN / RUN, GROUPS_PER_STEP = SLABS * 2 * OUT_FRAGMENTS * RUNS;
  auto group_index = [](int slab, int i, int run) { return (slab * 2 * OUT_FRAGMENTS + i) * RUNS + run; };
  StoredGroup next_groups[GROUPS_PER_STEP] = {};
  auto load_groups = [&](int step) {
    if constexpr (GROUP_SIZE > 0) {
#pragma unroll
      for (int n = 0; n < GROUPS_PER_STEP; ++n) {
        const int run = n % RUNS, i = n / RUNS % (2 * OUT_FRAGMENTS), slab = n / (RUNS * 2 * OUT_FRAGMENTS);
        const int input = (first_step + step) * STEP + slab * SLAB + quad_member() * SPAN + run * RUN;
        next_groups[n] = stored_group(scale, zero, stored_row(own_output(i)), min(input, INPUTS - 1));
      }
    }
  };

  float sums[OUT_FRAGMENTS][ROW_FRAGMENTS][4] = {};
  auto compute = [&](int step, int stage) {
    const u8* const weights = shared_memory() + stage * STAGE_BYTES;
    const u8* const inputs = weights + OUT_TILE * WEIGHT_PITCH;
    Group groups[GROUPS_PER_STEP];
#pragma unroll
    for (int n = 0; n < GROUPS_PER_STEP; ++n) groups[n] = prepared(next_groups[n]);
    load_groups(step + 1);
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      const int span = 4 * slab + quad_member();
      Chunk spans[2 * OUT_FRAGMENTS];
#pragma unroll
      for (int i = 0; i < 2 * OUT_FRAGMENTS; ++i) {
        spans[i] = *reinterpret_cast<const Chunk*>(weights + weight_offset(own_output(0), span) +
                                                   8 * i * WEIGHT_PITCH);
      }
#pragma unroll
      for (int chunk = 0; chunk < X_CHUNKS_PER_SPAN; ++chunk) {
        constexpr int PRODUCTS = PER_X_CHUNK / 4;  // each takes four inputs from every lane
        Pair<T> left[PRODUCTS][OUT_FRAGMENTS][4];
#pragma unroll
        for (int n = 0; n < PRODUCTS * OUT_FRAGMENTS * 4; ++n) {
          const int pair = n % 4, fragment = n / 4 % OUT_FRAGMENTS, product = n / (4 * OUT_FRAGMENTS);
          const int i = 2 * fragment + pair % 2, index = chunk * PER_X_CHUNK + 4 * product + 2 * (pair / 2);
          left[product][fragment][pair] =
              weight_pair<T>(spans[i], index, groups[group_index(slab, i, index / RUN)]);
        }
#pragma unroll
        for (int row = 0; row < ROW_TILE; row += 8) {
          const u8* source =
              inputs + x_offset(quad_index(), span * X_CHUNKS_PER_SPAN + chunk) + row * X_PITCH;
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
