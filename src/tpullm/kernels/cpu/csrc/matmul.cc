// Checks a product with a packed matrix, or with a stack of them, and cuts its rows into blocks.
#include <cstring>
#include <vector>

#include "jobs.h"
#include "pool.h"

namespace tpullm {
namespace {

// Enough rows to repay widening a panel, and few enough for their inputs to stay in the L2 cache.
constexpr Size kBlockRows = 144;
constexpr Size kPerWord[] = {1, 2, 4, 4, 8, 8, 4};

// The rows of one matrix. Those from `distinct` on repeat the one before.
struct Segment {
  Size first, distinct, stop;
};

// Returns the number of matrices.
Size read_matrix(const Call& call, MatmulJob& job) {
  job.format = Format(call.integer("format", 0, int(Format::kUint8)));
  job.parts = call.integer("parts", 1, 2);
  job.outputs = call.integer("outputs", 1, kLargest);
  job.panels = job.parts * divide_up(job.outputs, kPanel);
  job.words = round_up(job.inputs, kGroup) / kPerWord[int(job.format)];
  const Array weight = call.array("weight", {Dtype::kUint32}, {kAny, job.panels, job.words, kPanel});
  const Size count = weight.shape[0];
  job.weight = weight.as<std::uint32_t>();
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

auto arithmetic_for(const Call& call, const MatmulJob& job, const Level& level) {
  if (call.flag("integers")) {
    const bool plain_groups =
        job.group_size == kGroup && job.group_scale.dtype == Dtype::kUint16 && !job.group_zero;
    if (job.format == Format::kUint4 && plain_groups) return level.int4_matmul;
    if (job.format == Format::kInt8) return level.int8_matmul;
  }
  return call.flag("narrow") && job.format != Format::kFloat32 ? level.narrow_matmul : level.matmul;
}

bool same_rows(const void* rows, Size bytes, Size a, Size b) {
  const char* at = static_cast<const char*>(rows);
  return !rows || std::memcmp(at + a * bytes, at + b * bytes, bytes) == 0;
}

// A batch is padded with copies of one row. Multiplying it once makes padding nearly free, so a few sizes of
// program serve all batches, and no layer has to know how many of its rows are real.
Segment segment_of(const MatmulJob& job, Size first, Size stop) {
  const Size bytes = job.inputs * bytes_of(job.x.dtype);
  Size distinct = stop;
  while (distinct - 1 > first && same_rows(job.x.data, bytes, distinct - 2, stop - 1) &&
         same_rows(job.residual, job.width * sizeof(float), distinct - 2, stop - 1)) {
    --distinct;
  }
  return {first, distinct, stop};
}

}  // namespace

void matmul(const Call& call, const Level& level) {
  MatmulJob job{};
  job.x = call.array("x", kFloats, {kAny, kAny});
  job.rows = job.x.shape[0], job.inputs = job.x.shape[1];
  job.norm = norm_of(call, 'x', job.inputs);
  const Size num_matrices = read_matrix(call, job);
  job.activation = Activation(call.integer("activation", 0, int(Activation::kGeluTanh)));
  job.width = job.activation == Activation::kNone ? job.parts * job.outputs : job.outputs;
  job.residual = call.optional("residual", {Dtype::kFloat32}, {job.rows, job.width}).as<float>();
  job.y = call.array("y", {Dtype::kFloat32}, {job.rows, job.width}).as<float>();
  const Array counts = call.optional("counts", {Dtype::kInt32}, {num_matrices});
  if (!counts && num_matrices > 1) refuse("a stack of matrices needs counts");

  const auto multiply = arithmetic_for(call, job, level);

  std::vector<Segment> padded;
  std::vector<Block> blocks;
  Size stop = 0;
  for (Size matrix = 0; matrix < num_matrices; ++matrix) {
    const Size count = counts ? counts.as<std::int32_t>()[matrix] : job.rows;
    if (count < 0 || count > job.rows - stop) {
      refuse("counts[%ld] is %ld, with %ld rows left", long(matrix), long(count), long(job.rows - stop));
    }
    const Segment segment = segment_of(job, stop, stop + count);
    const Size live = segment.distinct - segment.first, pieces = divide_up(live, kBlockRows);
    for (Size i = 0; i < pieces; ++i) {
      blocks.push_back({matrix, stop + live * i / pieces, live * (i + 1) / pieces - live * i / pieces});
    }
    if (segment.distinct < segment.stop) padded.push_back(segment);
    stop = segment.stop;
  }
  job.blocks = blocks.data(), job.num_blocks = blocks.size();
  if (job.num_blocks) multiply(job);

  const Size bytes = job.width * sizeof(float);
  for (const Segment& segment : padded) {
    const float* last = job.y + (segment.distinct - 1) * job.width;
    const Size copies = segment.stop - segment.distinct;
    parallel(copies, copies * bytes / 16,
             [&](Size i) { std::memcpy(job.y + (segment.distinct + i) * job.width, last, bytes); });
  }
  std::memset(job.y + stop * job.width, 0, (job.rows - stop) * bytes);
}

}  // namespace tpullm
