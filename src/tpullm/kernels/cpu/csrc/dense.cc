// Checks the calls of the kernels that training adds. kernels/cpu/gradients.py says what each computes.
#include <cstring>
#include <vector>

#include "jobs.h"
#include "pool.h"

namespace tpullm {
namespace {

using Int = std::int32_t;
constexpr Dtypes kFloat32 = {Dtype::kFloat32};

Array result_of(const Call& call, Shape shape) { return in_huge_pages(call.array("y", kFloat32, shape)); }

void clear(const Array& array, Size first_row = 0) {
  Size width = 1;
  for (int axis = 1; axis < array.rank; ++axis) width *= array.shape[axis];
  std::memset(array.as<float>() + first_row * width, 0, (array.shape[0] - first_row) * width * sizeof(float));
}

View rows_from(const Array& array, Size first) {
  return View::of(array.as<float>() + first * array.shape[1], array.shape[1]);
}

View matrix_of(const Array& stack, Size index) {
  const Size offset = index * stack.shape[1] * stack.shape[2] * bytes_of(stack.dtype);
  return {stack.as<char>() + offset, stack.dtype, stack.shape[2], nullptr, false};
}

}  // namespace

void product(const Call& call, const Level& level) {
  const Array x = call.array("x", kFloat32, {kAny, kAny});
  const bool transposed = call.flag("transposed");
  const Size rows = x.shape[0], depth = x.shape[1];
  const Array weight =
      call.array("weight", kFloats, {kAny, transposed ? kAny : depth, transposed ? depth : kAny});
  const Size columns = weight.shape[transposed ? 1 : 2];
  const Array y = result_of(call, {rows, columns});
  const Array residual = call.optional("residual", kFloat32, {rows, columns});
  const std::vector<Block> groups = groups_of(call, weight.shape[0], rows);
  std::vector<Product> products;
  for (const auto& [matrix, first, count] : groups) {
    const View right = transposed ? matrix_of(weight, matrix).flipped() : matrix_of(weight, matrix);
    products.push_back({rows_from(x, first), right, rows_from(y, first), count, columns, depth,
                        residual ? rows_from(residual, first) : View{}});
  }
  level.products(products.data(), products.size());
  clear(y, groups.back().first + groups.back().count);
}

void outer_product(const Call& call, const Level& level) {
  const Array left = call.array("left", kFloat32, {kAny, kAny});
  const Array right = call.array("right", kFloat32, {left.shape[0], kAny});
  const Size rows = left.shape[1], columns = right.shape[1];
  const Array y = result_of(call, {kAny, rows, columns});
  std::vector<Product> products;
  for (const auto& [matrix, first, count] : groups_of(call, y.shape[0], left.shape[0])) {
    products.push_back({rows_from(left, first).flipped(), rows_from(right, first), matrix_of(y, matrix), rows,
                        columns, count});
  }
  level.products(products.data(), products.size());
}

void transposed_matmul(const Call& call, const Level& level) {
  const Array y = result_of(call, {kAny, kAny});
  MatmulJob packed{};
  packed.inputs = y.shape[1];
  const std::vector<Block> groups = groups_of(call, read_matrix(call, packed), y.shape[0]);
  const Array x = call.array("x", kFloat32, {y.shape[0], packed.parts * packed.outputs});
  if (packed.scale || packed.bias) refuse("the caller applies the scales of whole outputs, and any bias");
  for (Size part = 0; part < packed.parts; ++part) {
    std::vector<Product> products;
    for (const auto& [matrix, first, count] : groups) {
      const View left = View::of(x.as<float>() + first * x.shape[1] + part * packed.outputs, x.shape[1]);
      products.push_back({left,
                          {},
                          rows_from(y, first),
                          count,
                          packed.inputs,
                          packed.outputs,
                          part ? rows_from(y, first) : View{},
                          &packed,
                          matrix * packed.panels + part});
    }
    level.products(products.data(), products.size());
  }
  clear(y, groups.back().first + groups.back().count);
}

void dense_attention(const Call& call, const Level& level) {
  DenseAttentionJob job{};
  const Array positions = call.array("positions", {Dtype::kInt32}, {kAny, kAny});
  job.batch = positions.shape[0], job.length = positions.shape[1], job.positions = positions.as<Int>();
  const auto by_token = [&](const char* name) {
    return call.array(name, {Dtype::kInt32}, {job.batch, job.length}).as<Int>();
  };
  job.ends = by_token("ends"), job.first_visible = by_token("first_visible");
  job.last_visible = by_token("last_visible");
  const Size tokens = job.batch * job.length;
  for (Size i = 0; i < tokens; ++i) {
    if (job.last_visible[i] >= job.length) refuse("last_visible[%ld] lies past its row", long(i));
  }

  const Array q = call.array("q", kFloat32, {tokens, kAny, kAny});
  const Array k = call.array("k", kFloat32, {tokens, kAny, q.shape[2]});
  const Array v = call.array("v", kFloat32, {tokens, k.shape[1], kAny});
  const Size heads = q.shape[1];
  job.q = q.as<float>(), job.k = k.as<float>(), job.v = v.as<float>();
  job.kv_heads = k.shape[1], job.group = heads / job.kv_heads, job.head_dim = q.shape[2],
  job.value_dim = v.shape[2];
  if (heads % job.kv_heads) refuse("%ld heads cannot share %ld KV heads", long(heads), long(job.kv_heads));
  job.sinks = call.optional("sinks", kFloat32, {heads}).as<float>();
  job.scale = call.number("scale"), job.soft_cap = call.number("soft_cap");
  job.lanes = call.integer("lanes", 1, kLargest);

  job.out_gradient = call.optional("out_gradient", kFloat32, {tokens, heads, job.value_dim}).as<float>();
  if (!job.out_gradient) {
    job.out = call.array("out", kFloat32, {tokens, heads, job.value_dim}).as<float>();
    return level.dense_attention(job);
  }
  job.q_gradient = call.array("q_gradient", kFloat32, {tokens, heads, job.head_dim}).as<float>();
  const Array sums[] = {call.array("k_gradient", kFloat32, {job.lanes, tokens, job.kv_heads, job.head_dim}),
                        call.array("v_gradient", kFloat32, {job.lanes, tokens, job.kv_heads, job.value_dim}),
                        call.array("sinks_gradient", kFloat32, {job.lanes, job.batch, heads})};
  for (const Array& array : sums) clear(array);
  job.k_gradient = sums[0].as<float>(), job.v_gradient = sums[1].as<float>(),
  job.sinks_gradient = sums[2].as<float>();
  level.dense_attention(job);
}

void softmax(const Call& call, const Level& level) {
  const Array logits = call.array("logits", kFloat32, {kAny, kAny});
  const Size rows = logits.shape[0], width = logits.shape[1];
  const Array scale = call.optional("scale", kFloat32, {rows});
  level.softmax({logits.as<float>(), scale.as<float>(), rows, width,
                 call.array("logsumexp", kFloat32, {rows}).as<float>(),
                 scale ? result_of(call, {rows, width}).as<float>() : nullptr});
}

void gate(const Call& call, const Level& level) {
  const Array x = call.array("x", kFloat32, {kAny, 2, kAny});
  const Size rows = x.shape[0], width = x.shape[2];
  const Array gradient = call.optional("gradient", kFloat32, {rows, width});
  const Array y = gradient ? result_of(call, {rows, 2, width}) : result_of(call, {rows, width});
  const auto activation = Activation(call.integer("activation", 0, int(Activation::kGeluTanh)));
  level.gate({x.as<float>(), gradient.as<float>(), rows, width, activation, y.as<float>()});
}

void join_heads(const Call& call, const Level& level) {
  const Array qkv = call.array("qkv", kFloat32, {kAny, kAny, kAny, kAny});
  const Size tokens = qkv.shape[0], kv_heads = qkv.shape[1], group = qkv.shape[2] - 2, size = qkv.shape[3];
  if (group < 1 || size % 2)
    refuse("qkv must hold queries, a key and a value for each KV head, of an even size");
  level.join_heads({qkv.as<float>(),
                    tokens,
                    kv_heads,
                    group,
                    size,
                    {},
                    {},
                    call.array("cos_sin", kFloat32, {2, tokens, size / 2}).as<float>(),
                    call.array("q", kFloat32, {tokens, kv_heads * group, size}),
                    call.array("k", kFloat32, {tokens, kv_heads, size}),
                    call.array("v", kFloat32, {tokens, kv_heads, size})});
}

void zeros(const Call& call, const Level&) { clear(result_of(call, {kAny, kAny})); }

void pack_floats(const Call& call, const Level& level) {
  const Array plain = call.array("plain", kFloat32, {kAny, kAny, kAny, kPanel, kAny});
  const Size count = plain.shape[0], parts = plain.shape[1], panels = plain.shape[2], width = plain.shape[4];
  if (width % kGroup) refuse("plain must have its inputs padded to a multiple of %ld", long(kGroup));
  const Array packed = call.array("weight", {Dtype::kUint32}, {count, panels * parts, width, kPanel});
  level.pack_floats(plain.as<float>(), count, parts, panels, width, packed.as<float>());
}

}  // namespace tpullm
