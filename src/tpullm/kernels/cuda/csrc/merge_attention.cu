// Adds up the partial results of queries whose keys were split between thread blocks, in the keys' order.
#include "softmax.h"

struct Merge {
  int first_query, num_queries, first_partial, num_partials;
};

// `new_out` is the memory of `out`, which already has the results of the other queries.
KERNEL merge_attention(const T* out, const float* __restrict__ partials, const int* __restrict__ merges,
                       const float* sinks, const float* v_scale, T* new_out) {
  const Merge merge = reinterpret_cast<const Merge*>(merges)[blockIdx.x];
  const int kv_head = blockIdx.y;
  for (int i = threadIdx.x; i < merge.num_queries * VALUE_DIM; i += THREADS) {
    const int query = i / VALUE_DIM, dim = i % VALUE_DIM;
    Softmax softmax = {NO_PEAK, 0, 0};
#pragma unroll 4
    for (int n = 0; n < merge.num_partials; ++n) {
      const float* partial = partials + partial_offset(merge.first_partial + n, kv_head, query);
      softmax = plus(softmax, {partial[VALUE_DIM], partial[VALUE_DIM + 1], partial[dim]});
    }
    const int number = merge.first_query + query;
    new_out[head_of(number, kv_head) * VALUE_DIM + dim] = finish(softmax, number, kv_head, sinks, v_scale);
  }
}
