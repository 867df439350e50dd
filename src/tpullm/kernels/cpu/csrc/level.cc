// The arithmetic, compiled once for each instruction set. TPULLM_LEVEL names a function that puts in what
// that set does better than the ones before it.
#include "simd/attention.h"
#include "simd/matmul.h"

#if defined(TPULLM_NARROW)

void tpullm::TPULLM_LEVEL(Level& level) {
  level.narrow_matmul = run_floats<Narrow>;
  level.narrow_attention = run_attention<Narrow>;
}

#elif defined(TPULLM_INTEGERS)

void tpullm::TPULLM_LEVEL(Level& level) {
  level.int4_matmul = run_integers<4>;
  level.int8_matmul = run_integers<8>;
}

#else

#include "simd/choice.h"
#include "simd/delta_net.h"
#include "simd/dense_attention.h"
#include "simd/dense_rows.h"
#include "simd/low_rank.h"
#include "simd/mamba.h"
#include "simd/short_conv.h"

void tpullm::TPULLM_LEVEL(Level& level) {
  level.matmul = level.narrow_matmul = level.int8_matmul = run_floats<Wide>;
  level.int4_matmul = run_integers<4>;
  level.attention = level.narrow_attention = run_attention<Wide>;
  level.norm = run_norm, level.add = run_add;
  level.split_heads = run_split_heads, level.low_rank = run_low_rank;
  level.delta_net = run_delta_net, level.mamba = run_mamba, level.short_conv = run_short_conv;
  level.best = run_best, level.sample = run_sample, level.truncate = run_truncate, level.score = run_score;
  level.products = run_products, level.dense_attention = run_dense_attention, level.softmax = run_softmax;
  level.gate = run_gate, level.pack_floats = run_pack_floats, level.join_heads = run_join_heads;
}

#endif
