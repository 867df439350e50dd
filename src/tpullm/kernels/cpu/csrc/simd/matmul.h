// A matmul's two phases: normalize and lay out the rows, then multiply a few panels at a time.
#pragma once

#include "float_product.h"
#include "integer_product.h"
#include "norm.h"

namespace tpullm {
namespace {

// The commonest is unrolled, so that the vectors' long chains of arithmetic overlap.
INLINE void activate(Floats (&values)[kPanelVectors], Activation activation) {
  if (activation == Activation::kSilu) {
    UNROLL for (Floats& value : values) value = activated(value, Activation::kSilu);
  } else if (activation != Activation::kNone) {
    for (Floats& value : values) value = activated(value, activation);
  }
}

// Applies the scale, the bias, the activation and the residual to the sums of a panel, or of a gate's pair.
// kWhole says that the panel has no padding.
template <bool kWhole>
void epilogue(const MatmulJob& job, const Block& block, Size panel, const float* sums) {
  constexpr Size kRowsAhead = 16;
  const Activation activation = job.activation;
  const bool gated = job.parts == 2 && activation != Activation::kNone;
  const Size first = panel / job.parts * kPanel, count = kWhole ? kPanel : job.outputs - first;
  const Size rows = block.count, width = job.width;
  Floats scale[2][kPanelVectors], bias[2][kPanelVectors];
  for (Size part = 0; part < job.parts; ++part) {
    for (int v = 0; v < kPanelVectors; ++v) {
      const Size index = (block.matrix * job.parts + part) * job.outputs + first + v * kLanes;
      scale[part][v] = job.scale ? load(job.scale, index, count - v * kLanes) : splat(1.f);
      bias[part][v] = job.bias ? load(job.bias, index, count - v * kLanes) : Floats{};
    }
  }
  for (Size part = 0; part < (gated ? 1 : job.parts); ++part) {
    const Size start = block.first * width + part * job.outputs + first;
    float* const y = job.y + start;
    const float* const residual = job.residual ? job.residual + start : nullptr;
    for (Size row = 0; row < rows; ++row) {
      // Rows lie far apart, so the hardware does not see them coming.
      UNROLL for (Size offset = (row + kRowsAhead) * width, i = 0; i < kPanel; i += kLine / 4) {
        if (row + kRowsAhead >= rows) break;
        __builtin_prefetch(y + offset + i, 1);
        if (residual) __builtin_prefetch(residual + offset + i);
      }
      const auto value = [&](Size part, int v) {
        return fused(load(sums + (part * rows + row) * kPanel + v * kLanes), scale[part][v], bias[part][v]);
      };
      Floats results[kPanelVectors];
      UNROLL for (int v = 0; v < kPanelVectors; ++v) results[v] = value(part, v);
      activate(results, activation);
      UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const Size offset = row * width + v * kLanes, left = kWhole ? kLanes : count - v * kLanes;
        if (gated) results[v] *= value(1, v);
        if (residual) results[v] += load(residual + offset, left);
        store(y + offset, results[v], left);
      }
    }
  }
}

template <class Inputs>
void run_product(const MatmulJob& job, void (*product)(const Inputs&, const Block&, Size, Size, float*)) {
  const Inputs inputs{job};
  const Block &first = job.blocks[0], &last = job.blocks[job.num_blocks - 1];
  const Size rows = last.first + last.count, padded = round_up(job.inputs, kGroup);
  const bool is_ready = !job.norm.enabled && job.x.dtype == Dtype::kFloat32 && padded == job.inputs;
  for_rows(rows, padded, rows * padded, [&](Size row, float* room) {
    if (is_ready) return inputs.set(row, job.x.as<float>() + row * padded);
    for (Size i = padded - kGroup; i < padded; i += kLanes) store(room + i, Floats{});
    read_row(job.x, row * job.inputs, job.inputs, job.norm, room);
    inputs.set(row, room);
  });

  // Several panels take a chunk of many rows from the L2 cache, if that leaves each thread enough tasks.
  const bool plenty = first.count > 4 * kTileRows && job.num_blocks * job.panels >= 32 * num_threads();
  const Size together = plenty ? 4 : first.count == 1 ? 2 : job.parts;
  // Every thread gets as many tasks, and as nearly as can be as many panels. A gate stays with its values.
  const Size units = job.panels / job.parts, even = job.num_blocks == 1 ? num_threads() : 1;
  const Size tasks = least(units, round_up(divide_up(job.panels, together), even));
  const Size cycles = (rows + 4 * job.num_blocks) * job.panels * padded;
  parallel(job.num_blocks * tasks, cycles, [&](Size task) {
    const Block& block = job.blocks[task / tasks];
    const auto first_panel = [&](Size index) { return units * index / tasks * job.parts; };
    const Size panel = first_panel(task % tasks), panels = first_panel(task % tasks + 1) - panel;
    float* sums = Scratch<1>(Owner::kTask, {panels * block.count * kPanel}).next<float>();
    product(inputs, block, block.matrix * job.panels + panel, panels, sums);
    for (Size i = 0; i < panels; i += job.parts) {
      const bool whole = ((panel + i) / job.parts + 1) * kPanel <= job.outputs;
      (whole ? epilogue<true> : epilogue<false>)(job, block, panel + i, sums + i * block.count * kPanel);
    }
  });
}

template <class Math>
void run_floats(const MatmulJob& job) {
  switch (job.format) {
    case Format::kFloat32:
      if constexpr (Math::kInputs == 1) run_product(job, FloatProduct<Float32Format, Math>::run);
      return;
    case Format::kBfloat16:
      return run_product(job, FloatProduct<Bfloat16Format, Math>::run);
    case Format::kInt8:
      return run_product(job, FloatProduct<Int8Format, Math>::run);
    case Format::kFp8:
      return run_product(job, FloatProduct<Fp8Format, Math>::run);
    case Format::kUint4:
      return run_product(job, FloatProduct<Uint4Format, Math>::run);
    case Format::kFp4:
      return run_product(job, FloatProduct<Fp4Format, Math>::run);
    case Format::kUint8:
      return run_product(job, FloatProduct<Uint8Format, Math>::run);
  }
}

template <int kBits>
void run_integers(const MatmulJob& job) {
  run_product(job, IntegerProduct<kBits>::run);
}

}  // namespace
}  // namespace tpullm
