// Attention over a forest of texts with no cache, and its gradients. kernels/operands.py describes `Texts`.
//
// A thread block has a tile of tokens of its own, and meets each tile of other tokens that is listed for it.
// Either side has a *vector*, which is a query or a key, and a *load*, which is a value or the gradient of an
// output. So one loop serves three passes, and none needs an atomic sum:
//
//   pass         own      other    results
//   FORWARD      queries  keys     the outputs, and the logs of the softmaxes' totals
//   BY_QUERIES   queries  keys     the gradient of the queries
//   BY_KEYS      keys     queries  those of the keys and the values
#include "common.h"

constexpr bool FORWARD = PASS == 0, BY_KEYS = PASS == 2;
constexpr int TILE = 16 * THREADS / WARP, TILES = (LENGTH + TILE - 1) / TILE, HEADS = KV_HEADS * GROUP;
constexpr int OWN_HEADS = BY_KEYS ? KV_HEADS : HEADS, OTHER_HEADS = BY_KEYS ? HEADS : KV_HEADS;
constexpr int OTHERS = FORWARD ? 64 : 32;  // as many at once as the registers hold

struct alignas(16) Place {
  int last_visible, first_visible, position, end;
};

// What going back needs of a query's softmax. Scores are in units of log 2.
struct alignas(16) Summary {
  float log_total;
  float mean_slope;  // the output times its gradient
};

// A tile of either side, in shared memory.
struct Side {
  using Vectors = Table<HEAD_DIM * sizeof(T)>;
  using Loads = Table<VALUE_DIM * sizeof(T)>;
  static constexpr int BYTES = TILE * (Vectors::PITCH + Loads::PITCH + sizeof(Place) + sizeof(Summary));
  u8* start;

  MEMBER Vectors vectors() const { return {start}; }
  MEMBER Loads loads() const { return {vectors().from(TILE).start}; }
  MEMBER Place* places() const { return reinterpret_cast<Place*>(loads().from(TILE).start); }
  MEMBER Summary* summaries() const { return reinterpret_cast<Summary*>(places() + TILE); }
};
static_assert(SHARED_BYTES >= (1 + STAGES) * Side::BYTES);

INLINE bool sees(int query, Place of_query, int key, Place of_key) {
  return key <= of_query.last_visible && query < of_key.end && of_query.first_visible <= of_key.position;
}

// products += own x other.T, for 16 rows of the one and OTHERS of the other.
template <int SIZE, class Rows>
INLINE void multiply(float (&products)[OTHERS / 8][4], Rows own, Rows other) {
#pragma unroll 8
  for (int dim = 0; dim < SIZE; dim += 16) {
    Pair<T> left[4], right[4];
    load_square<false, T>(left, own, dim);
#pragma unroll
    for (int row = 0; row < OTHERS; row += 16) {
      load_square<false, T>(right, other.from(row), dim);
      mma(products[row / 8], left, right[0], right[2]);
      mma(products[row / 8 + 1], left, right[1], right[3]);
    }
  }
}

// sums += weights x other, for the DIM_TILE of its SIZE dimensions that start at `first_dim`.
template <int SIZE, class Rows>
INLINE void add_weighted(float (&sums)[DIM_TILE / 8][4], const float (&weights)[OTHERS / 8][4], Rows other,
                         int first_dim) {
#pragma unroll
  for (int row = 0; row < OTHERS; row += 16) {
    Pair<T> left[4], right[4];
    as_left_operand(left, weights[row / 8], weights[row / 8 + 1]);
#pragma unroll
    for (int dim = 0; dim < DIM_TILE; dim += 16) {
      if (first_dim + dim >= SIZE) break;
      load_square<true, T>(right, other.from(row), first_dim + dim);
      mma(sums[dim / 8], left, right[0], right[1]);
      mma(sums[dim / 8 + 1], left, right[2], right[3]);
    }
  }
}

// Writes a lane's share of one of its two rows.
template <int SIZE>
INLINE void store(T* row, const float (&sums)[DIM_TILE / 8][4], int half, int first_dim, float factor) {
#pragma unroll
  for (int i = 0; i < DIM_TILE / 8; ++i) {
    const int dim = first_dim + 8 * i + 2 * quad_member();
    const Pair<T> pair = pair_of<T>(sums[i][2 * half] * factor, sums[i][2 * half + 1] * factor);
    if (dim < SIZE) *reinterpret_cast<Pair<T>*>(row + dim) = pair;
  }
}

// For each own tile, `meetings` has the number of other tiles that it meets, and then those.
KERNEL dense_attention(const T* __restrict__ own_vectors, const T* __restrict__ own_loads,
                       const T* __restrict__ other_vectors, const T* __restrict__ other_loads,
                       const int* __restrict__ places, const int* __restrict__ meetings,
                       const float* __restrict__ summaries, const float* sinks,
                       T* __restrict__ vector_results, T* __restrict__ load_results,
                       float* __restrict__ log_totals) {
  // The tiles that meet the most others go first.
  const int own_tile = BY_KEYS ? blockIdx.y : TILES - 1 - blockIdx.y;
  const int head = blockIdx.x % OWN_HEADS, first_dim = blockIdx.x / OWN_HEADS % DIM_TILES * DIM_TILE;
  const int batch_row = blockIdx.x / (OWN_HEADS * DIM_TILES);
  const int* const meeting = meetings + (i64(batch_row) * TILES + own_tile) * (1 + TILES);
  auto side = [](int index) { return Side{shared_memory() + index * Side::BYTES}; };

  auto copy = [&](Side side, int tile, int heads, int head, const T* vectors, const T* loads, bool has_loads,
                  bool has_summaries) {
#pragma unroll
    for (int first = 0; first < TILE; first += THREADS / COPY_LANES) {
      const int row = first + threadIdx.x / COPY_LANES, column = tile * TILE + row;
      const i64 token = i64(batch_row) * LENGTH + column, index = token * heads + head;
      const bool real = LENGTH % TILE == 0 || column < LENGTH;
      copy_row<HEAD_DIM * sizeof(T)>(side.vectors().at(row, own_chunk_offset()), vectors + index * HEAD_DIM,
                                     real);
      if (has_loads) {
        copy_row<VALUE_DIM * sizeof(T)>(side.loads().at(row, own_chunk_offset()), loads + index * VALUE_DIM,
                                        real);
      }
    }
    const int row = threadIdx.x % TILE, column = tile * TILE + row;
    const i64 token = i64(batch_row) * LENGTH + column;
    if (threadIdx.x < TILE) {
      copy_chunk<16, 16>(reinterpret_cast<u8*>(side.places() + row), places + 4 * token, 0, column < LENGTH);
    } else if (has_summaries) {
      const float* summary = summaries + 4 * (token * heads + head);
      copy_chunk<16, 16>(reinterpret_cast<u8*>(side.summaries() + row), summary, 0, column < LENGTH);
    }
  };
  const Side own = side(STAGES);
  const int steps = meeting[0] * (BY_KEYS ? GROUP : 1);
  if (steps) copy(own, own_tile, OWN_HEADS, head, own_vectors, own_loads, !FORWARD, !FORWARD && !BY_KEYS);
  auto tile_of = [&](int step) { return meeting[1 + (BY_KEYS ? step / GROUP : step)]; };
  auto load = [&](int step, int stage) {
    const int other_head = BY_KEYS ? head * GROUP + step % GROUP : head / GROUP;
    copy(side(stage), tile_of(step), OTHER_HEADS, other_head, other_vectors, other_loads, true, BY_KEYS);
  };

  const int warp_row = 16 * warp_index();
  auto own_row = [&](int half) { return warp_row + quad_index() + 8 * half; };
  float vector_sums[DIM_TILE / 8][4] = {}, load_sums[DIM_TILE / 8][4] = {};
  float peaks[2] = {NO_PEAK, NO_PEAK}, totals[2] = {};
  auto meet = [&](Side other, int first, int first_column) {
    float weights[OTHERS / 8][4] = {}, slopes[OTHERS / 8][4] = {};
    multiply<HEAD_DIM>(weights, own.vectors().from(warp_row), other.vectors().from(first));
    if constexpr (!FORWARD)
      multiply<VALUE_DIM>(slopes, own.loads().from(warp_row), other.loads().from(first));
#pragma unroll
    for (int n = 0; n < OTHERS / 2; ++n) {
      const int mine = own_row(n / 2 % 2), theirs = first + 8 * (n / 4) + 2 * quad_member() + n % 2;
      const int my_column = own_tile * TILE + mine, their_column = first_column + theirs;
      const Place my_place = own.places()[mine], their_place = other.places()[theirs];
      const bool is_seen = BY_KEYS ? sees(their_column, their_place, my_column, my_place)
                                   : sees(my_column, my_place, their_column, their_place);
      float &weight = weights[n / 4][n % 4], &slope = slopes[n / 4][n % 4];
      const float capped = SOFT_CAP > 0 ? tanhf(weight * (SCALE / (SOFT_CAP > 0 ? SOFT_CAP : 1))) : 0;
      const float score = SOFT_CAP > 0 ? capped * (SOFT_CAP * LOG2_E) : weight * (SCALE * LOG2_E);
      weight = is_seen ? score : MINUS_INFINITY;
      if constexpr (!FORWARD) {
        const Summary summary = BY_KEYS ? other.summaries()[theirs] : own.summaries()[mine];
        weight = power_of_two(weight - summary.log_total);
        slope = weight * (slope - summary.mean_slope) * (1 - capped * capped);
      }
    }
    if constexpr (FORWARD) {
#pragma unroll
      for (int half = 0; half < 2; ++half) exponentiate(weights, half, peaks[half], totals[half], load_sums);
    } else {
      add_weighted<HEAD_DIM>(vector_sums, slopes, other.vectors().from(first), first_dim);
    }
    if constexpr (FORWARD || BY_KEYS)
      add_weighted<VALUE_DIM>(load_sums, weights, other.loads().from(first), first_dim);
  };
  pipeline<STAGES>(steps, load, [&](int step, int stage) {
    const int first_column = tile_of(step) * TILE;
#pragma unroll 1
    for (int first = 0; first < TILE; first += OTHERS) meet(side(stage), first, first_column);
  });

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int column = own_tile * TILE + own_row(half);
    const i64 index = (i64(batch_row) * LENGTH + column) * OWN_HEADS + head;
    float factor = 1;
    if constexpr (FORWARD) {
      const float sink = HAS_SINKS ? sinks[head] * LOG2_E : MINUS_INFINITY, peak = fmaxf(peaks[half], sink);
      const float rescale = power_of_two(peaks[half] - peak);
      const float total = sum_across<4>(totals[half]) * rescale + power_of_two(sink - peak);
      // Padding may see nothing.
      factor = total == 0 ? 0 : rescale / total;
      if (column < LENGTH && first_dim == 0 && quad_member() == 0) {
        log_totals[index] = total == 0 ? 0 : peak + logf(total) * LOG2_E;
      }
    }
    if (column >= LENGTH) continue;
    if constexpr (!FORWARD)
      store<HEAD_DIM>(vector_results + index * HEAD_DIM, vector_sums, half, first_dim, SCALE);
    if constexpr (FORWARD || BY_KEYS)
      store<VALUE_DIM>(load_results + index * VALUE_DIM, load_sums, half, first_dim, factor);
  }
}
