// Checks a step of a gated delta net.
#include <cstring>
#include <vector>

#include "jobs.h"

namespace tpullm {
namespace {

Array floats(const Call& call, const char* name, Shape shape) {
  return call.array(name, {Dtype::kFloat32}, shape);
}

// Two tasks must never write the same memory, or one write what another reads.
std::vector<StateRow> rows_of(const Array& table, Size tokens, Size slots) {
  std::vector<StateRow> rows;
  std::vector<bool> taken(tokens), written(slots);
  for (Size i = 0; i < table.shape[0]; ++i) {
    const std::int32_t* entry = table.as<std::int32_t>() + i * 5;
    const StateRow row{entry[0], entry[1], entry[2], entry[3], entry[4]};
    if (!row.count) continue;
    if (row.first < 0 || row.count < 0 || row.first + row.count > tokens || row.kept < (row.target >= 0) ||
        row.kept > row.count) {
      refuse("row %ld keeps %ld of %ld tokens from %ld, and the step has %ld", long(i), long(row.kept),
             long(row.count), long(row.first), long(tokens));
    }
    if (least(row.source, row.target) < -1 || most(row.source, row.target) >= slots) {
      refuse("row %ld has the slots %ld and %ld, and there are %ld", long(i), long(row.source),
             long(row.target), long(slots));
    }
    for (Size token = row.first; token < row.first + row.count; taken[token++] = true) {
      if (taken[token]) refuse("token %ld is in two rows", long(token));
    }
    if (row.target >= 0 && written[row.target]) refuse("slot %ld is written twice", long(row.target));
    if (row.target >= 0) written[row.target] = true;
    rows.push_back(row);
  }
  for (const StateRow& row : rows) {
    // A row may update its own slot, unless tokens that it does not keep still need the old state.
    const bool in_place = row.source == row.target && row.kept == row.count;
    if (row.source >= 0 && written[row.source] && !in_place) {
      refuse("slot %ld is both read and written", long(row.source));
    }
  }
  return rows;
}

}  // namespace

void delta_net(const Call& call, const Level& level) {
  DeltaJob job{};
  const Array out = floats(call, "out", {kAny, kAny, kAny, kAny});
  const Size tokens = out.shape[0], heads = job.key_heads = out.shape[1], group = job.group = out.shape[2];
  job.out = out.as<float>(), job.value_dim = out.shape[3];
  const Array ssm_state = floats(call, "new_ssm_state", {kAny, heads, kAny, job.value_dim});
  if (ssm_state.shape[2] % group)
    refuse("ssm_state must hold %ld value heads for each key head", long(group));
  const Size slots = ssm_state.shape[0];
  job.ssm_state = ssm_state.as<float>(), job.key_dim = ssm_state.shape[2] / group;
  const Array conv_state = floats(call, "new_conv_state", {slots, heads, kAny, job.channels()});
  job.conv_state = conv_state.as<float>(), job.width = conv_state.shape[2] + 1;
  if (floats(call, "ssm_state", {kAny, kAny, kAny, kAny}).data != ssm_state.data ||
      floats(call, "conv_state", {kAny, kAny, kAny, kAny}).data != conv_state.data) {
    refuse("the states must be updated in place");
  }
  job.projected = floats(call, "projected", {tokens, heads, job.projected_size()}).as<float>();
  job.rates = floats(call, "rates", {tokens, heads, 2, group}).as<float>();
  job.conv_weight = floats(call, "conv_weight", {heads, job.width, job.channels()}).as<float>();
  job.log_rate = floats(call, "log_rate", {heads, group}).as<float>();
  job.rate_bias = floats(call, "rate_bias", {heads, group}).as<float>();
  job.norm = {true, false, float(call.number("eps")), 0, call.array("gain", kFloats, {job.value_dim}), {}};
  const std::vector<StateRow> rows = rows_of(call.array("table", {Dtype::kInt32}, {kAny, 5}), tokens, slots);
  job.rows = rows.data(), job.num_rows = rows.size();

  Size live = 0, end = 0;
  for (const StateRow& row : rows) live += row.count, end = most(end, row.first + row.count);
  job.cycles = live * heads * group * job.key_dim * job.value_dim / 4;
  const Size token_size = heads * group * job.value_dim, unused = live == end ? end : 0;
  std::memset(job.out + unused * token_size, 0, (tokens - unused) * token_size * sizeof(float));
  level.delta_net(job);
}

}  // namespace tpullm
