// Ragged paged attention. A thread block takes one work item, for one KV head and one tile of the values.
#include "softmax.h"

// A tile of one row's queries, and the keys that it reads. attention.py lists them.
struct Item {
  int row, first_query, num_queries, first_key, stop_key;
  int partial;  // where the result goes if other items read the rest of the keys, and otherwise -1
};

constexpr int WARPS = THREADS / WARP, KEY_TILE = 16 * WARPS;
constexpr int SLOT_BYTES = PARTS * PADDED_DIM * sizeof(Stored);
using Queries = Table<PADDED_DIM * sizeof(T)>;
using Slots = Table<SLOT_BYTES>;
constexpr int RESULT_STRIDE = VALUE_TILE + 8;
// A warp takes FRAGMENTS times 16 queries, which share what it reads of the keys and the values.
constexpr int WARP_QUERIES = 16 * FRAGMENTS;
constexpr int KEYS_PER_THREAD = KEY_TILE * COPY_LANES / THREADS;
static_assert(QUERY_TILE == WARP_QUERIES * WARPS);
static_assert(SHARED_BYTES >= QUERY_TILE * Queries::PITCH + STAGES * KEY_TILE * Slots::PITCH);
static_assert(SHARED_BYTES >= QUERY_TILE * RESULT_STRIDE * sizeof(float));

// One warp's running softmax for 16 queries. A lane has a share of two of them, in the layout of a product.
struct Running {
  int first_visible[2], last_visible[2];
  float peak[2], total[2];
  float weighted[VALUE_TILE / 8][4];
};

// Turns the products of 16 queries and KEYS keys into weights. The first key is at `position`.
template <int KEYS>
INLINE void weigh(Running& running, float (&scores)[KEYS / 8][4], int position, float scale) {
  auto score_of = [&](int half, int i) -> float& { return scores[i / 2][2 * half + i % 2]; };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int i = 0; i < KEYS / 4; ++i) {
      float& score = score_of(half, i);
      if constexpr (SOFT_CAP > 0) {
        score = tanhf(score * (scale / SOFT_CAP)) * (SOFT_CAP * LOG2_E);
      } else {
        score *= scale * LOG2_E;
      }
    }
  }
  // Neither end of what a query sees ever moves back, and most tiles lie between the two.
  if (position < running.first_visible[1] || position + KEYS - 1 > running.last_visible[0]) {
#pragma unroll
    for (int n = 0; n < KEYS / 2; ++n) {
      const int half = n % 2, i = n / 2, key = position + 8 * (i / 2) + 2 * quad_member() + i % 2;
      if (key < running.first_visible[half] || key > running.last_visible[half])
        score_of(half, i) = MINUS_INFINITY;
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    exponentiate(scores, half, running.peak[half], running.total[half], running.weighted);
  }
}

// Folds KEYS keys into the first COUNT of a warp's softmaxes. `slots` holds them.
template <int COUNT, int KEYS>
INLINE void fold(Running (&running)[FRAGMENTS], Queries queries, Slots slots, int position, int first_dim,
                 float scale) {
  float scores[COUNT][KEYS / 8][4] = {};
#pragma unroll 8
  for (int dim = 0; dim < PADDED_DIM; dim += 16) {
    Pair<T> q[COUNT][4], k[4];
#pragma unroll
    for (int f = 0; f < COUNT; ++f) {
      load_square<false, T>(q[f], queries.from(16 * f), dim);
    }
#pragma unroll
    for (int key = 0; key < KEYS; key += 16) {
      load_square<false, Stored>(k, slots.from(key), dim);
#pragma unroll
      for (int f = 0; f < COUNT; ++f) {
        mma(scores[f][key / 8], q[f], k[0], k[2]);
        mma(scores[f][key / 8 + 1], q[f], k[1], k[3]);
      }
    }
  }
#pragma unroll
  for (int f = 0; f < COUNT; ++f) weigh<KEYS>(running[f], scores[f], position, scale);

#pragma unroll
  for (int key = 0; key < KEYS; key += 16) {
    Pair<T> weights[COUNT][4], v[4];
#pragma unroll
    for (int f = 0; f < COUNT; ++f) as_left_operand(weights[f], scores[f][key / 8], scores[f][key / 8 + 1]);
#pragma unroll
    for (int dim = 0; dim < VALUE_TILE; dim += 16) {
      load_square<true, Stored>(v, slots.from(key), (PARTS - 1) * PADDED_DIM + first_dim + dim);
#pragma unroll
      for (int f = 0; f < COUNT; ++f) {
        mma(running[f].weighted[dim / 8], weights[f], v[0], v[1]);
        mma(running[f].weighted[dim / 8 + 1], weights[f], v[2], v[3]);
      }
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

  // With no more than 16 queries, as in a decode, each warp takes all of them and 16 of each tile's keys.
  const bool splits_keys = item.num_queries <= 16;
  const int warp_query = splits_keys ? 0 : WARP_QUERIES * warp_index();
  const Slots stages = {shared_memory()};
  const Queries queries = {stages.from(STAGES * KEY_TILE).start};

  // The blocks of a thread's keys are looked up a tile before it copies them.
  const int* const table = tables + i64(item.row) * TABLE_WIDTH;
  auto own_key = [&](int i) { return i * (THREADS / COPY_LANES) + threadIdx.x / COPY_LANES; };
  int blocks[KEYS_PER_THREAD];
  auto look_up = [&](int tile) {
#pragma unroll
    for (int i = 0; i < KEYS_PER_THREAD; ++i) {
      const int position = item.first_key + tile * KEY_TILE + own_key(i);
      blocks[i] = table[u32(min(position, item.stop_key - 1)) / BLOCK_SIZE];
    }
  };
  look_up(0);

  constexpr int QUERY_CHUNKS = PADDED_DIM * sizeof(T) / 16;
  for (int i = threadIdx.x; i < (splits_keys ? 16 : QUERY_TILE) * QUERY_CHUNKS; i += THREADS) {
    const int query = i / QUERY_CHUNKS, offset = i % QUERY_CHUNKS * 16;
    const T* head = q + head_of(item.first_query + query, kv_head) * HEAD_DIM;
    u8* target = queries.at(query, offset);
    copy_chunk<HEAD_DIM * sizeof(T), QUERY_CHUNKS * 16>(target, head, offset, query < item.num_queries);
  }

  Running running[FRAGMENTS] = {};
#pragma unroll
  for (int n = 0; n < 2 * FRAGMENTS; ++n) {
    const int query = min(warp_query + quad_index() + 8 * n, item.num_queries - 1);
    const int token = (item.first_query + query) / GROUP;
    running[n / 2].first_visible[n % 2] = first_visible[token];
    running[n / 2].last_visible[n % 2] = min(last_visible[token], item.stop_key - 1);
    running[n / 2].peak[n % 2] = NO_PEAK;
  }

  const float scale = HAS_K_SCALE ? SCALE * *k_scale : SCALE;
  auto load = [&](int tile, int stage) {
#pragma unroll
    for (int i = 0; i < KEYS_PER_THREAD; ++i) {
      const u32 position = item.first_key + tile * KEY_TILE + own_key(i);
      const i64 slot = i64(blocks[i]) * BLOCK_SIZE + position % BLOCK_SIZE;
      const Slot* source = cache + (slot * KV_HEADS + kv_head) * PARTS * PADDED_DIM;
      u8* target = stages.from(stage * KEY_TILE).at(own_key(i), own_chunk_offset());
      // Slots past the end may hold NaN, and zero times NaN is NaN. So they are not read.
      copy_row<SLOT_BYTES>(target, source, int(position) < item.stop_key);
    }
    look_up(tile + 1);
  };
  auto compute = [&](int tile, int stage) {
    const Slots slots = stages.from(stage * KEY_TILE);
    const int position = item.first_key + tile * KEY_TILE;
    if (splits_keys) {
      const int key = 16 * warp_index();
      if (position + key >= item.stop_key) return;
      fold<1, 16>(running, queries, slots.from(key), position + key, first_dim, scale);
    } else if (warp_query < item.num_queries) {
      fold<FRAGMENTS, KEY_TILE>(running, queries.from(warp_query), slots, position, first_dim, scale);
    }
  };
  pipeline<STAGES>((item.stop_key - item.first_key + KEY_TILE - 1) / KEY_TILE, load, compute);
  __syncthreads();  // nobody reads the queries or the keys any more

  float* const results = reinterpret_cast<float*>(shared_memory());
#pragma unroll
  for (int f = 0; f < FRAGMENTS; ++f) {
    spread(running[f], results + (WARP_QUERIES * warp_index() + 16 * f) * RESULT_STRIDE);
  }
  __syncthreads();  // every warp's results are there

#pragma unroll 2
  for (int i = RUN * threadIdx.x; i < item.num_queries * VALUE_TILE; i += RUN * THREADS) {
    const int query = i / VALUE_TILE, dim = first_dim + i % VALUE_TILE;
    if (dim >= VALUE_DIM) continue;
    auto result_of = [&](int warp) {
      return softmax_in<VALUE_TILE>(results + (WARP_QUERIES * warp + query) * RESULT_STRIDE, i % VALUE_TILE);
    };
    Softmax softmax = result_of(0);
    for (int warp = 1; splits_keys && warp < WARPS; ++warp) softmax = plus(softmax, result_of(warp));
    if (item.partial < 0) {
      finish(softmax, item.first_query + query, kv_head, dim, sinks, v_scale, out);
    } else {
      float* partial = partials + partial_offset(item.partial, kv_head, query);
      *reinterpret_cast<Run<float>*>(partial + dim) = softmax.weighted;
      if (dim == 0) {
        partial[VALUE_DIM] = softmax.peak;
        partial[VALUE_DIM + 1] = softmax.total;
      }
    }
  }
}
