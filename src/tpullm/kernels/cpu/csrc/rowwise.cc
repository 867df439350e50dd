// Checks the calls of the kernels that treat each row alone.
#include <cstring>
#include <string>

#include "jobs.h"

namespace tpullm {
namespace {

using Int = std::int32_t;

float* floats(const Call& call, const char* name, Shape shape) {
  return call.array(name, {Dtype::kFloat32}, shape).as<float>();
}

Int* integers(const Call& call, const char* name, Shape shape) {
  return call.array(name, {Dtype::kInt32}, shape).as<Int>();
}

// A negative index stands for none.
const Int* indices(const Call& call, const char* name, Size count, Size limit) {
  const Int* values = integers(call, name, {count});
  for (Size i = 0; i < count; ++i) {
    if (values[i] >= limit)
      refuse("%s[%ld] is %d, and must be below %ld", name, long(i), values[i], long(limit));
  }
  return values;
}

Logits logits_of(const Call& call) {
  const Array logits = call.array("logits", {Dtype::kFloat32}, {kAny, kAny});
  const Size width = logits.shape[1];
  return {logits.as<float>(), logits.shape[0], width, call.integer("num_tokens", 1, least(width, kLargest))};
}

Truncation truncation_of(const Call& call, Size rows) {
  return {floats(call, "temperature", {rows}), floats(call, "top_p", {rows}), floats(call, "min_p", {rows}),
          integers(call, "top_k", {rows})};
}

}  // namespace

Norm norm_of(const Call& call, char owner, Size width) {
  std::string text;
  const auto name = [&](const char* rest) { return (text = owner).append(rest).c_str(); };
  const double eps = call.number(name("_eps"), -1);
  if (eps < 0) return {};
  return {true,
          call.flag(name("_centred")),
          float(eps),
          float(call.number(name("_offset"))),
          call.optional(name("_gain"), kFloats, {width}),
          call.optional(name("_bias"), kFloats, {width})};
}

void copy(const Call& call, const Level&) {
  using D = Dtype;
  const Array x =
      call.array("x", {D::kFloat32, D::kBfloat16, D::kInt32, D::kUint32, D::kUint16, D::kUint8}, {kAny});
  std::memcpy(call.array("y", {x.dtype}, {x.shape[0]}).data, x.data, x.shape[0] * bytes_of(x.dtype));
}

void norm(const Call& call, const Level& level) {
  const Array x = call.array("x", kFloats, {kAny, kAny});
  const Size rows = x.shape[0], width = x.shape[1];
  level.norm({x, rows, width, norm_of(call, 'x', width), floats(call, "y", {rows, width})});
}

void add(const Call& call, const Level& level) {
  const Array x = call.array("x", {Dtype::kFloat32}, {kAny, kAny});
  const Size rows = x.shape[0], width = x.shape[1];
  level.add({x.as<float>(), floats(call, "y", {rows, width}), rows, width, float(call.number("factor", 1)),
             floats(call, "sum", {rows, width})});
}

void split_heads(const Call& call, const Level& level) {
  const Array qkv = call.array("qkv", {Dtype::kFloat32}, {kAny, kAny, kAny, kAny});
  const Size tokens = qkv.shape[0], kv_heads = qkv.shape[1], group = qkv.shape[2] - 2, size = qkv.shape[3];
  if (group < 1) refuse("qkv must hold queries, a key and a value for each KV head");
  const Array cos_sin = call.optional("cos_sin", {Dtype::kFloat32}, {2, tokens, size / 2});
  if (cos_sin && size % 2) refuse("a head of size %ld cannot be rotated in pairs", long(size));
  level.split_heads({qkv.as<float>(), tokens, kv_heads, group, size, norm_of(call, 'q', size),
                     norm_of(call, 'k', size), cos_sin.as<float>(),
                     call.array("q", kFloats, {tokens, kv_heads * group, size}),
                     call.array("k", kFloats, {tokens, kv_heads, size}),
                     call.array("v", kFloats, {tokens, kv_heads, size})});
}

void low_rank(const Call& call, const Level& level) {
  const Array x = call.array("x", {Dtype::kFloat32}, {kAny, kAny});
  const Size rows = x.shape[0], inputs = x.shape[1];
  const Array down = call.array("down", {Dtype::kFloat32}, {kAny, kAny, inputs});
  const Size num_slots = down.shape[0], rank = down.shape[1];
  const Array up = call.array("up", {Dtype::kFloat32}, {num_slots, rank, kAny});
  level.low_rank({x.as<float>(), down.as<float>(), up.as<float>(), indices(call, "slots", rows, num_slots),
                  rows, inputs, rank, up.shape[2], floats(call, "y", {rows, up.shape[2]})});
}

void best(const Call& call, const Level& level) {
  const Logits logits = logits_of(call);
  level.best(logits, integers(call, "tokens", {logits.rows}), integers(call, "finite", {logits.rows}));
}

void sample(const Call& call, const Level& level) {
  const Logits logits = logits_of(call);
  level.sample(logits, truncation_of(call, logits.rows), integers(call, "seeds", {logits.rows, 2}),
               integers(call, "counters", {logits.rows}), integers(call, "tokens", {logits.rows}));
}

void truncate(const Call& call, const Level& level) {
  const Logits logits = logits_of(call);
  level.truncate(logits, truncation_of(call, logits.rows),
                 indices(call, "chosen", logits.rows, logits.num_tokens),
                 floats(call, "result", {logits.rows, logits.num_tokens}));
}

void score(const Call& call, const Level& level) {
  const Logits logits = logits_of(call);
  const Size num_top = call.integer("num_top", 0, logits.num_tokens);
  level.score(logits, indices(call, "tokens", logits.rows, logits.width), num_top,
              integers(call, "ids", {logits.rows, 1 + num_top}),
              floats(call, "logprobs", {logits.rows, 1 + num_top}), integers(call, "ranks", {logits.rows}));
}

}  // namespace tpullm
