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
  for (int i = RUN * threadIdx.x; i < merge.num_queries * VALUE_DIM; i += RUN * THREADS) {
    const int query = i / VALUE_DIM, dim = i % VALUE_DIM;
    Softmax softmax = {NO_PEAK};
#pragma unroll 8
    for (int n = 0; n < merge.num_partials; ++n) {
      const float* partial = partials + partial_offset(merge.first_partial + n, kv_head, query);
      softmax = plus(softmax, softmax_in<VALUE_DIM>(partial, dim));
    }
    finish(softmax, merge.first_query + query, kv_head, dim, sinks, v_scale, new_out);
  }
}
