// Ragged paged attention. A thread block takes one work item, for one KV head and one tile of the values.
#include "softmax.h"

// A tile of one row's queries, and the keys that it reads. attention.py lists them.
struct Item {
  int row, first_query, num_queries, first_key, stop_key;
  int partial;  // where the result goes if other items read the rest of the keys, and otherwise -1
};

constexpr int WARPS = THREADS / WARP, KEY_TILE = 16 * WARPS;
constexpr int SLOT_BYTES = PARTS * PADDED_DIM * sizeof(Stored);
// Rows are one chunk longer than their data, so that eight of them lie in different banks.
constexpr int QUERY_PITCH = PADDED_DIM * sizeof(T) + 16, SLOT_PITCH = SLOT_BYTES + 16;
constexpr int RESULT_STRIDE = VALUE_TILE + 8;
static_assert(QUERY_TILE == 16 * WARPS);
static_assert(SHARED_BYTES >= QUERY_TILE * QUERY_PITCH + STAGES * KEY_TILE * SLOT_PITCH);
static_assert(SHARED_BYTES >= QUERY_TILE * RESULT_STRIDE * sizeof(float));

// One warp's running softmax for 16 queries. A lane has a share of two of them, in the layout of a product.
struct Running {
  int first_visible[2], last_visible[2];
  float peak[2], total[2];
  float weighted[VALUE_TILE / 8][4];
};

// Folds KEYS keys into the softmax. `slots` holds them, and the first is at `position`.
template <int KEYS>
INLINE void fold(Running& running, const u8* queries, const u8* slots, int position, int first_dim,
                 float scale) {
  float scores[KEYS / 8][4] = {};
#pragma unroll 8
  for (int dim = 0; dim < PADDED_DIM; dim += 16) {
    Pair<T> q[4], k[4];
    load_square<false, QUERY_PITCH>(q, reinterpret_cast<const T*>(queries) + dim);
#pragma unroll
    for (int key = 0; key < KEYS; key += 16) {
      load_square<false, SLOT_PITCH>(k, reinterpret_cast<const Stored*>(slots + key * SLOT_PITCH) + dim);
      mma(scores[key / 8], q, k[0], k[2]);
      mma(scores[key / 8 + 1], q, k[1], k[3]);
    }
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float peak = running.peak[half];
#pragma unroll
    for (int i = 0; i < KEYS / 4; ++i) {
      float& score = scores[i / 2][2 * half + i % 2];
      const int key = position + 8 * (i / 2) + 2 * quad_member() + i % 2;
      if constexpr (SOFT_CAP > 0) {
        score = tanhf(score * (scale / SOFT_CAP)) * (SOFT_CAP * LOG2_E);
      } else {
        score *= scale * LOG2_E;
      }
      if (key < running.first_visible[half] || key > running.last_visible[half]) score = MINUS_INFINITY;
      peak = fmaxf(peak, score);
    }
    peak = max_across<4>(peak);
    const float rescale = exp2f(running.peak[half] - peak);
    running.peak[half] = peak;
    running.total[half] *= rescale;
#pragma unroll
    for (int i = 0; i < KEYS / 4; ++i) {
      float& score = scores[i / 2][2 * half + i % 2];
      score = exp2f(score - peak);
      running.total[half] += score;
    }
#pragma unroll
    for (int i = 0; i < VALUE_TILE / 4; ++i) running.weighted[i / 2][2 * half + i % 2] *= rescale;
  }

  // Two products side by side have the layout of a left operand, so the weights stay in their registers.
#pragma unroll
  for (int key = 0; key < KEYS; key += 16) {
    Pair<T> weights[4], v[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float (&product)[4] = scores[key / 8 + i / 2];
      weights[i] = pair_of<T>(product[2 * (i % 2)], product[2 * (i % 2) + 1]);
    }
    const Stored* values =
        reinterpret_cast<const Stored*>(slots + key * SLOT_PITCH) + (PARTS - 1) * PADDED_DIM;
#pragma unroll
    for (int dim = 0; dim < VALUE_TILE; dim += 16) {
      load_square<true, SLOT_PITCH>(v, values + first_dim + dim);
      mma(running.weighted[dim / 8], weights, v[0], v[1]);
      mma(running.weighted[dim / 8 + 1], weights, v[2], v[3]);
    }
  }
}

// Leaves a warp's results in shared memory, a query to a row: the weighted values, the peak and the total.
INLINE void spread(const Running& running, float* results) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float* row = results + (quad_index() + 8 * half) * RESULT_STRIDE;
#pragma unroll
    for (int i = 0; i < VALUE_TILE / 4; ++i) {
      row[8 * (i / 2) + 2 * quad_member() + i % 2] = running.weighted[i / 2][2 * half + i % 2];
    }
    const float total = sum_across<4>(running.total[half]);
    if (quad_member() == 0) {
      row[VALUE_TILE] = running.peak[half];
      row[VALUE_TILE + 1] = total;
    }
  }
}

KERNEL attention(const T* __restrict__ q, const Slot* __restrict__ cache, const int* __restrict__ items,
                 const int* __restrict__ first_visible, const int* __restrict__ last_visible,
                 const int* __restrict__ tables, const float* sinks, const float* k_scale,
                 const float* v_scale, T* __restrict__ out, float* __restrict__ partials) {
  const int first_dim = blockIdx.x % VALUE_TILES * VALUE_TILE, kv_head = blockIdx.x / VALUE_TILES % KV_HEADS;
  const Item item = reinterpret_cast<const Item*>(items)[blockIdx.x / (VALUE_TILES * KV_HEADS)];
  if (item.num_queries == 0) return;

  // A warp takes 16 of the queries. If there are no more, as in a decode, it takes 16 of each tile's keys.
  const bool splits_keys = item.num_queries <= 16;
  const int warp_query = splits_keys ? 0 : 16 * warp_index();
  u8* const queries = shared_memory();
  u8* const stages = queries + QUERY_TILE * QUERY_PITCH;

  constexpr int QUERY_CHUNKS = PADDED_DIM * sizeof(T) / 16, SLOT_CHUNKS = SLOT_BYTES / 16;
  for (int i = threadIdx.x; i < (splits_keys ? 16 : QUERY_TILE) * QUERY_CHUNKS; i += THREADS) {
    const int query = i / QUERY_CHUNKS, offset = i % QUERY_CHUNKS * 16;
    const bool real = query < item.num_queries;
    const T* head = q + head_of(item.first_query + (real ? query : 0), kv_head) * HEAD_DIM;
    copy_chunk<HEAD_DIM * sizeof(T)>(queries + query * QUERY_PITCH + offset, head, offset, real);
  }

  Running running = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = min(warp_query + quad_index() + 8 * half, item.num_queries - 1);
    const int token = (item.first_query + query) / GROUP;
    running.first_visible[half] = first_visible[token];
    running.last_visible[half] = min(last_visible[token], item.stop_key - 1);
    running.peak[half] = NO_PEAK;
  }

  const int* const table = tables + i64(item.row) * TABLE_WIDTH;
  const float scale = HAS_K_SCALE ? SCALE * *k_scale : SCALE;
  auto load = [&](int tile, int stage) {
    for_each<KEY_TILE * SLOT_CHUNKS>([&](int i) {
      const int key = i / SLOT_CHUNKS, offset = i % SLOT_CHUNKS * 16;
      const int wanted = item.first_key + tile * KEY_TILE + key;
      // Slots past the end may hold NaN, and zero times NaN is NaN. So they are not read.
      const u32 position = min(wanted, item.stop_key - 1);
      const i64 slot = i64(table[position / BLOCK_SIZE]) * BLOCK_SIZE + position % BLOCK_SIZE;
      const Slot* source = cache + (slot * KV_HEADS + kv_head) * PARTS * PADDED_DIM;
      u8* target = stages + (stage * KEY_TILE + key) * SLOT_PITCH + offset;
      copy_chunk<SLOT_BYTES>(target, source, offset, wanted < item.stop_key);
    });
  };
  auto compute = [&](int tile, int stage) {
    const u8* slots = stages + stage * KEY_TILE * SLOT_PITCH;
    const int position = item.first_key + tile * KEY_TILE;
    if (splits_keys) {
      const int key = 16 * warp_index();
      if (position + key >= item.stop_key) return;
      fold<16>(running, queries, slots + key * SLOT_PITCH, position + key, first_dim, scale);
    } else if (warp_query < item.num_queries) {
      fold<KEY_TILE>(running, queries + warp_query * QUERY_PITCH, slots, position, first_dim, scale);
    }
  };
  pipeline<STAGES>((item.stop_key - item.first_key + KEY_TILE - 1) / KEY_TILE, load, compute);

  float* const results = reinterpret_cast<float*>(shared_memory());
  spread(running, results + 16 * warp_index() * RESULT_STRIDE);
  __syncthreads();  // every warp's results are there

  for (int i = threadIdx.x; i < item.num_queries * VALUE_TILE; i += THREADS) {
    const int query = i / VALUE_TILE, dim = first_dim + i % VALUE_TILE;
    if (dim >= VALUE_DIM) continue;
    auto result_of = [&](int warp) -> Softmax {
      const float* row = results + (16 * warp + query) * RESULT_STRIDE;
      return {row[VALUE_TILE], row[VALUE_TILE + 1], row[i % VALUE_TILE]};
    };
    Softmax softmax = result_of(0);
    for (int warp = 1; splits_keys && warp < WARPS; ++warp) softmax = plus(softmax, result_of(warp));
    if (item.partial < 0) {
      const int number = item.first_query + query;
      out[head_of(number, kv_head) * VALUE_DIM + dim] = finish(softmax, number, kv_head, sinks, v_scale);
    } else {
      float* partial = partials + partial_offset(item.partial, kv_head, query);
      partial[dim] = softmax.weighted;
      if (dim == 0) {
        partial[VALUE_DIM] = softmax.peak;
        partial[VALUE_DIM + 1] = softmax.total;
      }
    }
  }
}
