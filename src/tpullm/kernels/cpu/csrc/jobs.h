// What each kernel is to do, once its call has been checked.
//
// The .cc files check calls and cut them into tasks, and are compiled once. The arithmetic in simd/ trusts
// these jobs, and is compiled for each instruction set. A row's sums have one order, whatever the other rows,
// the tasks and the threads are, so its result is the same to the bit in any batch.
#pragma once

#include <vector>

#include "call.h"
#include "compact.h"

namespace tpullm {

constexpr Dtypes kFloats = {Dtype::kFloat32, Dtype::kBfloat16};
constexpr Size kLargest = 1 << 30;

// (x - mean) / rms * (gain + gain_offset) + bias, of which the mean, the gain and the bias are optional.
struct Norm {
  bool enabled, centred;
  float eps, gain_offset;
  Array gain, bias;
};

struct NormJob {
  Array x;
  Size rows, width;
  Norm norm;
  float* y;
};

// sum = x + factor * y
struct AddJob {
  const float *x, *y;
  Size rows, width;
  float factor;
  float* sum;
};

// A packed matrix is [panels, words, kPanel]: a panel is the 32-bit words of kPanel outputs, transposed.
// Inputs are padded with zeros to a multiple of kGroup. The panels of a gate and of its values alternate.
constexpr Size kPanel = 32, kGroup = 32;

// These two follow the lists in kernels/cpu/packing.py and kernels/cpu/backend.py.
enum class Format { kFloat32, kBfloat16, kInt8, kFp8, kUint4, kFp4, kUint8 };
enum class Activation { kNone, kSilu, kRelu, kReluSquared, kGelu, kGeluTanh };

// Some rows that are multiplied by one matrix of a stack.
struct Block {
  Size matrix, first, count;
};

struct MatmulJob {
  Array x;
  Size rows, inputs;
  Norm norm;

  Format format;
  const std::uint32_t* weight;
  CompactMatrix compact;  // takes the place of `weight` for bfloat16
  Size panels, words;
  Size parts, outputs;  // a matrix has parts x outputs rows
  Array group_scale, group_zero;
  Size groups, group_size;
  Array scale, bias;

  const Block* blocks;
  Size num_blocks;
  Activation activation;  // with two parts, the result is activation(first) * second
  const float* residual;
  float* y;
  Size width;
};

struct HeadsJob {
  const float* qkv;
  Size tokens, kv_heads, group, head_dim;
  Norm q_norm, k_norm;
  const float* cos_sin;
  Array q, k, v;
};

struct LowRankJob {
  const float *x, *down, *up;
  const std::int32_t* slots;
  Size rows, inputs, rank, outputs;
  float* y;
};

// Keys are taken this many at a time, from a multiple of it.
constexpr Size kKeys = 64;

struct Sequence {
  const std::int32_t* blocks;
  Size first_token, start, stop;  // its tokens of this step are at the positions from start to stop
  Size first_key;                 // the first that any of them sees
};

struct Query {
  const Sequence* sequence;
  Size token, position, first_key, stop_key;
};

struct AttentionJob {
  Array q, out;
  Size kv_heads, group, head_dim, value_dim;
  bool latent;  // a value is the start of its key, and a page has keys alone
  // [kv_heads, blocks, parts, part_size]. Products run along the keys' dimensions and the values' tokens, and
  // narrow items are paired along those: keys are [head_dim / pair, block_size, pair], and values are
  // [block_size / pair, head_dim, pair]. An odd size is padded.
  Array cache;
  Size num_blocks, block_size;
  float scale, soft_cap, v_scale;
  const float* sinks;

  // A team is the queries from teams[i] up to teams[i + 1]. It reads once the keys that its queries share.
  const Query* queries;
  const Size* teams;
  Size num_teams, cycles;

  char* page(Size head, Size block) const {
    return cache.as<char>() + (head * num_blocks + block) * page_bytes();
  }
  Size parts() const { return latent ? 1 : 2; }
  Size part_size() const { return round_up(block_size, 2) * round_up(head_dim, 2); }
  Size page_bytes() const { return parts() * part_size() * bytes_of(cache.dtype); }
};

// Whether two sequences both had all the keys from `first` on before this step, and in the same blocks.
bool share_keys(const Sequence& a, const Sequence& b, Size first, Size block_size);

// The first `kept` of its tokens enter the state that it leaves in the slot `target`. A slot of -1 is none.
struct StateRow {
  Size first, count, kept, source, target;
};

// What every recurrent layer has. kernels/states.py has the arrays' shapes.
struct RecurrentJob {
  const float *projected, *conv_weight, *conv_bias;
  float *conv_state, *ssm_state, *out;
  Size tokens, heads, width;
  Size channels, projected_size, ssm_size, out_size;  // those of one head
  Size head_stride, tap_stride;                       // of conv_weight
  Size first_input;      // where a head's projection has the convolution's inputs
  bool gates_inputs;     // they are multiplied by the start of that projection
  const StateRow* rows;  // the decodes come first: those that take one token from a slot to a slot
  Size num_rows, num_decodes, live_tokens;
};

// A layer in which each value head keeps a matrix from keys to values.
struct ScanJob : RecurrentJob {
  Size group, key_dim, value_dim;
  const float* log_rate;
};

struct DeltaJob : ScanJob {
  const float *rates, *rate_bias;
  Norm norm;
  bool is_kda;  // each channel of a key has its own decay, and the gates are sigmoids

  Size decays() const { return is_kda ? key_dim : 1; }
};

struct MambaJob : ScanJob {
  const float *step_bias, *skip;
  float least_step, largest_step;
};

struct Logits {
  const float* values;
  Size rows, width, num_tokens;  // columns from num_tokens on are never chosen
};

struct Truncation {
  const float *temperature, *top_p, *min_p;
  const std::int32_t* top_k;
};

// A matrix whose stored rows are `stride` items apart, in the order of `rows` if there is one.
struct View {
  const void* data;
  Dtype dtype;
  Size stride;
  const Size* rows;
  bool transposed;  // its stored rows are its columns

  static View of(const float* data, Size stride, const Size* rows = nullptr) {
    return {data, Dtype::kFloat32, stride, rows, false};
  }
  View flipped() const { return {data, dtype, stride, rows, !transposed}; }
  template <class Item>
  Item* row(Size index) const {
    return static_cast<Item*>(const_cast<void*>(data)) + (rows ? rows[index] : index) * stride;
  }
};

// result = left @ right, plus the addend if it has data. Only `right` may be bfloat16.
struct Product {
  View left, right, result;
  Size rows, columns, depth;
  View addend{};
  const MatmulJob* packed = nullptr;  // takes the place of `right`, with its outputs as the rows
  Size first_panel = 0;
};

// `Texts` in kernels/operands.py says which keys a query sees.
struct DenseAttentionJob {
  const float *q, *k, *v, *sinks;
  const std::int32_t *positions, *ends, *first_visible, *last_visible;
  Size batch, length, kv_heads, group, head_dim, value_dim;
  float scale, soft_cap;
  Size lanes;  // the tasks that share a head's queries. Each sums gradients of its own for the keys.
  float* out;
  const float* out_gradient;  // if it is given, the four below are computed in place of `out`
  float *q_gradient, *k_gradient, *v_gradient, *sinks_gradient;

  Size heads() const { return kv_heads * group; }
};

// With a scale, y is each row's softmax times that.
struct SoftmaxJob {
  const float *logits, *scale;
  Size rows, width;
  float *logsumexp, *y;
};

// y is activation(gates) * values or, given the gradient of that, the gradient of x.
struct GateJob {
  const float *x, *gradient;  // x is [rows, 2, width]
  Size rows, width;
  Activation activation;
  float* y;
};

// One instruction set's arithmetic.
struct Level {
  void (*norm)(const NormJob&);
  void (*add)(const AddJob&);
  void (*matmul)(const MatmulJob&);
  void (*narrow_matmul)(const MatmulJob&);  // may round its operands to bfloat16
  void (*int8_matmul)(const MatmulJob&);    // may round the activations to int8, in groups of kGroup
  void (*int4_matmul)(const MatmulJob&);    // the same, for groups of that size with bfloat16 scales
  void (*split_heads)(const HeadsJob&);
  void (*low_rank)(const LowRankJob&);
  void (*attention)(const AttentionJob&);
  void (*narrow_attention)(const AttentionJob&);
  void (*delta_net)(const DeltaJob&);
  void (*mamba)(const MambaJob&);
  void (*short_conv)(const RecurrentJob&);
  void (*best)(const Logits&, std::int32_t* tokens, std::int32_t* finite);
  void (*sample)(const Logits&, const Truncation&, const std::int32_t* seeds, const std::int32_t* counters,
                 std::int32_t* tokens);
  void (*truncate)(const Logits&, const Truncation&, const std::int32_t* chosen, float* result);
  void (*score)(const Logits&, const std::int32_t* tokens, Size num_top, std::int32_t* ids, float* logprobs,
                std::int32_t* ranks);
  void (*products)(const Product*, Size count);
  void (*dense_attention)(const DenseAttentionJob&);
  void (*softmax)(const SoftmaxJob&);
  void (*gate)(const GateJob&);
  void (*pack_floats)(const float* plain, Size count, Size parts, Size panels, Size width, float* packed);
  void (*join_heads)(const HeadsJob&);
};

// level.cc defines one of these each time it is compiled. They follow the list in kernels/cpu/toolchain.py.
void avx2(Level&), avx512(Level&), avx512_vnni(Level&), avx512_bf16(Level&), neon(Level&),
    neon_dotprod(Level&), neon_i8mm(Level&), neon_bf16(Level&);

// The kernels. Each refuses a bad call before it writes anything, but checks a Segment only as it reads it.
void norm(const Call&, const Level&);
void add(const Call&, const Level&);
void matmul(const Call&, const Level&);
void pack(const Call&, const Level&);
void unpack(const Call&, const Level&);
void lookup(const Call&, const Level&);
void split_heads(const Call&, const Level&);
void low_rank(const Call&, const Level&);
void attention(const Call&, const Level&);
void delta_net(const Call&, const Level&);
void kda(const Call&, const Level&);
void mamba(const Call&, const Level&);
void short_conv(const Call&, const Level&);
void copy(const Call&, const Level&);
void reserve(const Call&, const Level&);
void best(const Call&, const Level&);
void sample(const Call&, const Level&);
void truncate(const Call&, const Level&);
void score(const Call&, const Level&);
void product(const Call&, const Level&);
void outer_product(const Call&, const Level&);
void transposed_matmul(const Call&, const Level&);
void dense_attention(const Call&, const Level&);
void softmax(const Call&, const Level&);
void gate(const Call&, const Level&);
void zeros(const Call&, const Level&);
void pack_floats(const Call&, const Level&);
void join_heads(const Call&, const Level&);

// Reads a packed stack of matrices with `job.inputs` inputs, and returns how many it has.
Size read_matrix(const Call&, MatmulJob& job);

// The live rows of each matrix, end to end, from the array "counts". The rest are padding, which costs no
// arithmetic, so a few sizes of program serve all batches.
std::vector<Block> groups_of(const Call&, Size num_matrices, Size rows);

// The norm whose arrays and settings have this letter before their names.
Norm norm_of(const Call&, char owner, Size width);

}  // namespace tpullm
