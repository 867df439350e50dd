// Checks a product with a packed matrix, or with a stack of them, and cuts its rows into blocks.
#include <cstring>
#include <vector>

#include "jobs.h"
#include "pool.h"

namespace tpullm {
namespace {

// Enough rows to repay dequantizing a panel, and few enough for their inputs to stay in the L2 cache.
constexpr Size kBlockRows = 144;
constexpr Size kPerWord[] = {1, 2, 4, 4, 8, 8, 4};

auto arithmetic_for(const Call& call, const MatmulJob& job, const Level& level) {
  if (call.flag("integers")) {
    const bool plain_groups =
        job.group_size == kGroup && job.group_scale.dtype == Dtype::kUint16 && !job.group_zero;
    if (job.format == Format::kUint4 && plain_groups) return level.int4_matmul;
    if (job.format == Format::kInt8) return level.int8_matmul;
  }
  return call.flag("narrow") && job.format != Format::kFloat32 ? level.narrow_matmul : level.matmul;
}

}  // namespace

Size read_matrix(const Call& call, MatmulJob& job) {
  job.format = Format(call.integer("format", 0, int(Format::kUint8)));
  job.parts = call.integer("parts", 1, 2);
  job.outputs = call.integer("outputs", 1, kLargest);
  job.panels = job.parts * divide_up(job.outputs, kPanel);
  job.words = round_up(job.inputs, kGroup) / kPerWord[int(job.format)];
  Size count;
  if (job.format == Format::kBfloat16) {
    job.compact = CompactMatrix::of(call, job.panels, job.words);
    count = job.compact.count;
  } else {
    const Array weight = call.array("weight", {Dtype::kUint32}, {kAny, job.panels, job.words, kPanel});
    job.weight = weight.as<std::uint32_t>(), count = weight.shape[0];
  }
  job.scale = call.optional("scale", {Dtype::kFloat32}, {count, job.parts * job.outputs});
  job.bias = call.optional("bias", kFloats, {count, job.parts * job.outputs});
  job.group_scale = call.optional("group_scale", {Dtype::kFloat32, Dtype::kUint16, Dtype::kUint8},
                                  {count, job.panels, kAny, kPanel});
  job.groups = job.group_scale ? job.group_scale.shape[2] : 1;
  job.group_size = job.inputs / job.groups;
  job.group_zero = call.optional("group_zero", {Dtype::kUint8}, {count, job.panels, job.groups, kPanel});
  if (job.inputs % job.groups) refuse("%ld inputs are not %ld groups", long(job.inputs), long(job.groups));
  const bool is_unsigned = job.format == Format::kUint4 || job.format == Format::kUint8;
  if ((job.group_scale && job.format < Format::kFp8) || (job.group_zero && !is_unsigned)) {
    refuse("this format has no such scales or zeros for its groups");
  }
  return count;
}

std::vector<Block> groups_of(const Call& call, Size num_matrices, Size rows) {
  const Array counts = call.optional("counts", {Dtype::kInt32}, {num_matrices});
  if (!counts && num_matrices > 1) refuse("a stack of matrices needs counts");
  std::vector<Block> groups;
  for (Size matrix = 0, stop = 0; matrix < num_matrices; stop += groups[matrix++].count) {
    const Size count = counts ? counts.as<std::int32_t>()[matrix] : rows;
    if (count < 0 || count > rows - stop) {
      refuse("counts[%ld] is %ld, with %ld rows left", long(matrix), long(count), long(rows - stop));
    }
    groups.push_back({matrix, stop, count});
  }
  return groups;
}

void matmul(const Call& call, const Level& level) {
  MatmulJob job{};
  job.x = call.array("x", kFloats, {kAny, kAny});
  job.rows = job.x.shape[0], job.inputs = job.x.shape[1];
  job.norm = norm_of(call, 'x', job.inputs);
  const Size num_matrices = read_matrix(call, job);
  job.activation = Activation(call.integer("activation", 0, int(Activation::kGeluTanh)));
  job.width = job.activation == Activation::kNone ? job.parts * job.outputs : job.outputs;
  job.residual = call.optional("residual", {Dtype::kFloat32}, {job.rows, job.width}).as<float>();
  job.y = in_huge_pages(call.array("y", {Dtype::kFloat32}, {job.rows, job.width})).as<float>();
  const auto multiply = arithmetic_for(call, job, level);

  std::vector<Block> blocks;
  Size stop = 0;
  for (const auto& [matrix, first, count] : groups_of(call, num_matrices, job.rows)) {
    for (Size i = 0, pieces = divide_up(count, kBlockRows); i < pieces; ++i) {
      blocks.push_back({matrix, first + count * i / pieces, count * (i + 1) / pieces - count * i / pieces});
    }
    stop = first + count;
  }
  job.blocks = blocks.data(), job.num_blocks = blocks.size();
  if (job.num_blocks) multiply(job);
  std::memset(job.y + stop * job.width, 0, (job.rows - stop) * job.width * sizeof(float));
}

}  // namespace tpullm
