// Checks a step of each kind of recurrent layer.
#include <algorithm>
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

Array state_of(const Call& call, const char* name, const char* new_name, Shape shape) {
  const Array state = floats(call, new_name, shape);
  if (floats(call, name, shape).data != state.data) refuse("the states must be updated in place");
  return state;
}

// These two fill in what the kinds have in common, and return the number of slots.
Size read_convolution(const Call& call, const Array& out, RecurrentJob& job) {
  job.out = out.as<float>(), job.tokens = out.shape[0], job.heads = out.shape[1];
  job.out_size = out.shape[2] * out.shape[3];
  const Array state = state_of(call, "conv_state", "new_conv_state", {kAny, job.heads, kAny, kAny});
  job.conv_state = state.as<float>(), job.width = state.shape[2] + 1, job.channels = state.shape[3];
  return state.shape[0];
}

Size read_scan(const Call& call, ScanJob& job) {
  const Array out = floats(call, "out", {kAny, kAny, kAny, kAny});
  const Size slots = read_convolution(call, out, job);
  job.group = out.shape[2], job.value_dim = out.shape[3];
  job.key_dim = call.integer("key_dim", 1, kLargest), job.ssm_size = job.key_dim * job.out_size;
  if (job.channels != 2 * job.key_dim + job.out_size) {
    refuse("conv_state has %ld channels, and must have those of a query, a key and the values",
           long(job.channels));
  }
  return slots;
}

// Reads the table, and gives zeros to the tokens that are in no row.
template <class Job>
void run_rows(const Call& call, Job& job, Size slots, void (*arithmetic)(const Job&)) {
  std::vector<StateRow> rows = rows_of(call.array("table", {Dtype::kInt32}, {kAny, 5}), job.tokens, slots);
  const auto is_decode = [](const StateRow& row) {
    return row.count == 1 && least(row.source, row.target) >= 0;
  };
  job.num_decodes = std::partition(rows.begin(), rows.end(), is_decode) - rows.begin();
  job.rows = rows.data(), job.num_rows = rows.size();
  Size end = 0;
  for (const StateRow& row : rows) job.live_tokens += row.count, end = most(end, row.first + row.count);
  const Size token_size = job.heads * job.out_size, unused = job.live_tokens == end ? end : 0;
  std::memset(job.out + unused * token_size, 0, (job.tokens - unused) * token_size * sizeof(float));
  if (job.num_rows) arithmetic(job);
}

void delta_rule(const Call& call, const Level& level, bool is_kda) {
  DeltaJob job{};
  const Size slots = read_scan(call, job), heads = job.heads, group = job.group;
  job.is_kda = is_kda, job.projected_size = job.channels + job.out_size;
  job.head_stride = job.width * job.channels, job.tap_stride = job.channels;
  job.ssm_state =
      state_of(call, "ssm_state", "new_ssm_state", {slots, heads, group * job.key_dim, job.value_dim})
          .as<float>();
  job.projected = floats(call, "projected", {job.tokens, heads, job.projected_size}).as<float>();
  job.rates = floats(call, "rates", {job.tokens, heads, 1 + job.decays(), group}).as<float>();
  job.conv_weight = floats(call, "conv_weight", {heads, job.width, job.channels}).as<float>();
  job.log_rate = floats(call, "log_rate", {heads, group}).as<float>();
  job.rate_bias = floats(call, "rate_bias", {heads, job.decays() * group}).as<float>();
  job.norm = {true, false, float(call.number("eps")), 0, call.array("gain", kFloats, {job.value_dim}), {}};
  run_rows(call, job, slots, level.delta_net);
}

}  // namespace

void delta_net(const Call& call, const Level& level) { delta_rule(call, level, false); }
void kda(const Call& call, const Level& level) { delta_rule(call, level, true); }

void mamba(const Call& call, const Level& level) {
  MambaJob job{};
  const Size slots = read_scan(call, job), heads = job.heads, value_heads = heads * job.group;
  job.projected_size = job.channels + job.out_size + job.group;
  job.head_stride = job.channels, job.tap_stride = heads * job.channels;
  job.ssm_state =
      state_of(call, "ssm_state", "new_ssm_state", {slots, heads, job.key_dim, job.out_size}).as<float>();
  job.projected = floats(call, "projected", {job.tokens, heads, job.projected_size}).as<float>();
  job.conv_weight = floats(call, "conv_weight", {job.width, heads, job.channels}).as<float>();
  job.conv_bias = call.optional("conv_bias", {Dtype::kFloat32}, {heads, job.channels}).as<float>();
  job.log_rate = floats(call, "log_rate", {value_heads}).as<float>();
  job.step_bias = floats(call, "step_bias", {value_heads}).as<float>();
  job.skip = floats(call, "skip", {value_heads}).as<float>();
  job.least_step = call.number("least_step"), job.largest_step = call.number("largest_step", __builtin_inf());
  run_rows(call, job, slots, level.mamba);
}

void short_conv(const Call& call, const Level& level) {
  RecurrentJob job{};
  const Size slots = read_convolution(call, floats(call, "out", {kAny, 1, 1, kAny}), job),
             channels = job.channels;
  if (job.out_size != channels)
    refuse("out has %ld channels, and conv_state has %ld", long(job.out_size), long(channels));
  job.projected_size = 3 * channels, job.tap_stride = channels;
  job.first_input = 2 * channels, job.gates_inputs = true;
  job.projected = floats(call, "projected", {job.tokens, 3, channels}).as<float>();
  job.conv_weight = floats(call, "conv_weight", {job.width, channels}).as<float>();
  job.conv_bias = call.optional("conv_bias", {Dtype::kFloat32}, {channels}).as<float>();
  run_rows(call, job, slots, level.short_conv);
}

}  // namespace tpullm
