// Products with activations as floats. A few rows dequantize the weights in registers; more rows dequantize
// a chunk of a panel into the L1 cache, once for them all. Both take the same steps in the same order.
#pragma once

#include "formats.h"

namespace tpullm {
namespace {

// Activations are laid out as [chunks, rows, kChunk], so that a tile's are one piece with a fixed stride.
constexpr Size kChunk = WholePanel::kInputStride;
// With more rows, half a panel's sums leave AVX2 too few registers to restore bfloat16 in.
constexpr int kRowsByColumns = 5;
// How far ahead weights are asked for, in all streams together.
constexpr Size kStreamBytes = 2048;

template <class Math>
struct FloatInputs {
  const MatmulJob& job;
  const Size steps = round_up(job.inputs, kGroup) / Math::kInputs;
  Word* const words = Scratch<1>(Owner::kJob, {round_up(steps, kChunk) * job.rows}).next<Word>();

  // A row's inputs in the chunk that starts at `step`.
  Word* at(Size step, Size row) const { return words + step * job.rows + row * kChunk; }

  void set(Size row, const float* x) const {
    for (Size step = 0; step < steps; step += kChunk) {
      Word* to = at(step, row);
      const Size count = least(kChunk, steps - step) * Math::kInputs;
      for (Size i = 0; i < count; i += kLanes) store_inputs<Math>(to, i, load(x + step * Math::kInputs + i));
    }
  }
};

template <class Format, class Math>
struct FloatProduct {
  using Inputs = FloatInputs<Math>;
  using Reader = PanelReader<Format, Math>;
  using Stream = StreamOf<Format>;
  static constexpr int kSteps = Reader::kStepsInAWord;

  // bfloat16 is so cheap to restore that a tile's worth of rows can do without the stage.
  static constexpr int kMostDirectRows =
      std::is_same_v<Format, Bfloat16Format> ? kRowsByColumns : kDirectRows;

  // `sums` is [panels, block.count, kPanel].
  static void run(const Inputs& x, const Block& block, Size first_panel, Size panels, float* sums) {
    if (block.count > kMostDirectRows || !Reader::has_whole_words(x.job)) {
      return staged(x, block, first_panel, panels, sums);
    }
    with_constant<kMostDirectRows>(block.count, [&](auto rows) {
      constexpr int kRows = rows.value;
      Size i = 0;
      // Two streams of memory arrive faster than one.
      if constexpr (kRows == 1 && !Format::kGrouped && kPanelVectors <= 4) {
        for (; i + 2 <= panels; i += 2) direct<1, 2>(x, block.first, first_panel + i, sums + i * kPanel);
      }
      for (; i < panels; ++i) {
        if constexpr (kRows <= kDirectRows || kPanelVectors == kTileVectors) {
          direct<kRows, 1>(x, block.first, first_panel + i, sums + i * kRows * kPanel);
        } else {
          by_columns<kRows>(x, block.first, first_panel + i, sums + i * kRows * kPanel);
        }
      }
    });
  }

  template <int kRows, int kPanels>
  static void direct(const Inputs& x, Size row, Size panel, float* result) {
    static_assert(kPanels == 1 || !Format::kGrouped);
    Reader reader(x.job, panel);
    Stream streams[kPanels];
    UNROLL for (int p = 0; p < kPanels; ++p) streams[p] = Stream(x.job, panel + p, 0);
    // Past a panel's end, a stream goes on in the next panel that no other stream is reading.
    constexpr Size kAhead = kStreamBytes / kPanels;
    const Size near_end = x.steps - kAhead / Stream::kRowBytes * kSteps;
    const Size past_others = kAhead + (kPanels - 1) * x.job.words * Stream::kRowBytes;
    const auto prefetch = [&](const Stream& stream, Size step) {
      const std::uint8_t* const wanted = stream.at + (step >= near_end ? past_others : kAhead);
      __builtin_prefetch(wanted, 0, 2), __builtin_prefetch(wanted + kLine, 0, 2);
    };
    for (Size first = 0; first < x.steps; first += kChunk) {
      add_chunk<kRows, 1, 0>(x, row, first, reader, streams, result, prefetch);
    }
  }

  // For rows whose sums would not all fit in registers: each chunk is read twice, for half of the outputs.
  template <int kRows>
  static void by_columns(const Inputs& x, Size row, Size panel, float* result) {
    for (Size first = 0; first < x.steps; first += kChunk) {
      const Size rows = least(kChunk, x.steps - first) / kSteps, bytes = rows * Stream::kRowBytes;
      const char* const start = static_cast<const char*>(Stream::address(x.job, panel, first / kSteps));
      Prefetcher prefetcher(start + bytes + kStreamBytes, bytes, 2 * rows);
      add_half<kRows, 0>(x, row, panel, first, result, prefetcher);
      add_half<kRows, 1>(x, row, panel, first, result, prefetcher);
    }
  }

  template <int kRows, int kHalf>
  static __attribute__((noinline)) void add_half(const Inputs& x, Size row, Size panel, Size first,
                                                 float* result, Prefetcher& wanted) {
    Prefetcher prefetcher = wanted;
    Reader reader(x.job, panel);
    Stream streams[] = {Stream(x.job, panel, first / kSteps)};
    add_chunk<kRows, 2, kHalf>(x, row, first, reader, streams, result,
                               [&](const Stream&, Size) { prefetcher.fetch_some(); });
    wanted = prefetcher;
  }

  // Multiplies the chunk that starts at the step `first` by every kPasses-th vector of each panel.
  template <int kRows, int kPasses, int kPass, int kPanels, class Prefetch>
  static INLINE void add_chunk(const Inputs& x, Size row, Size first, Reader& reader,
                               Stream (&streams)[kPanels], float* result, const Prefetch& prefetch) {
    constexpr int kVectors = kPanelVectors / kPasses;
    Floats sums[kPanels * kRows][kVectors] = {};
    const Word* inputs = x.at(first, row);
    for (Size step = first, stop = least(first + kChunk, x.steps); step < stop;) {
      const Size end = least(step + kSegmentRows * kSteps, stop);
      UNROLL for (Stream& stream : streams) stream.begin_segment(x.job, (end - step) / kSteps);
      for (; step < end; step += kSteps, inputs += kSteps) {
        reader.reach(step * Math::kInputs);
        UNROLL for (int p = 0; p < kPanels; ++p) {
          prefetch(streams[p], step);
          PanelRow words;
          streams[p].read(words);
          UNROLL for (int within = 0; within < kSteps; ++within) {
            UNROLL for (int i = 0; i < kRows * kVectors; ++i) {
              const int r = i / kVectors, v = i % kVectors * kPasses + kPass;
              Floats& sum = sums[p * kRows + r][i % kVectors];
              const Words weights = reader.operand(words[v], within, v),
                          input = splat(inputs[r * kChunk + within]);
              sum = kPasses > 1 ? Math::step_in_place(sum, weights, input) : Math::step(sum, weights, input);
            }
          }
        }
      }
    }
    UNROLL for (int i = 0; i < kPanels * kRows; ++i) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        float* const total = result + i * kPanel + (v * kPasses + kPass) * kLanes;
        store(total, first ? sums[i][v] + load(total) : sums[i][v]);
      }
    }
  }

  static void staged(const Inputs& x, const Block& block, Size first_panel, Size panels, float* sums) {
    alignas(kLine) Word stage[kChunk * kPanel];
    const Size last_panel = first_panel + panels - 1;
    for (Size step = 0; step < x.steps; step += kChunk) {
      const Size steps = least(kChunk, x.steps - step);
      for (Size panel = first_panel; panel <= last_panel; ++panel) {
        // After the last chunk, this thread is likely to get the next panels.
        const Size next_step = panel < last_panel ? step : step + steps < x.steps ? step + steps : 0;
        const Size next_panel = panel < last_panel || !next_step ? panel + 1 : first_panel;
        const Size next_bytes = least(kChunk, x.steps - next_step) / kSteps * Stream::kRowBytes;
        Prefetcher prefetcher(Stream::address(x.job, next_panel, next_step / kSteps), next_bytes,
                              iterations_of(block.count, steps) + (Format::kPerWord > 1) * steps / kUnroll);
        float* panel_sums = sums + (panel - first_panel) * block.count * kPanel;
        const Tile tile{x.at(step, block.first), steps, panel_sums, step == 0};
        if constexpr (Format::kPerWord == 1) {
          multiply<Math>(tile, block.count, WholePanel{panel_words(x.job, panel, step)}, prefetcher);
        } else {
          dequantize(x.job, panel, step, steps, stage, prefetcher);
          multiply<Math>(tile, block.count, WholePanel{stage}, prefetcher);
        }
      }
    }
  }

  static void dequantize(const MatmulJob& job, Size panel, Size first, Size steps, Word* stage,
                         Prefetcher& wanted) {
    Prefetcher prefetcher = wanted;
    Reader reader(job, panel);
    if (Format::kGrouped && !Reader::has_whole_words(job))
      return dequantize_slowly(reader, panel_words(job, panel, first / kSteps), first, steps, stage);
    Stream stream(job, panel, first / kSteps);
    for (Size offset = 0; offset < steps;) {
      const Size end = least(offset + kSegmentRows * kSteps, steps);
      stream.begin_segment(job, (end - offset) / kSteps);
      for (; offset < end; offset += kSteps) {
        reader.reach((first + offset) * Math::kInputs);
        PanelRow words;
        stream.read(words);
        if (offset % kUnroll == 0) prefetcher.fetch_some();
        UNROLL for (int step = 0; step < kSteps; ++step) {
          UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            store(stage + (offset + step) * kPanel + v * kLanes, reader.operand(words[v], step, v));
          }
        }
      }
    }
    wanted = prefetcher;
  }

  // A group may end at any weight.
  static void dequantize_slowly(Reader reader, const Word* words, Size first, Size steps, Word* stage) {
    for (Size offset = 0; offset < steps; ++offset) {
      Floats weights[Math::kInputs][kPanelVectors];
      for (int i = 0; i < Math::kInputs; ++i) {
        reader.reach((first + offset) * Math::kInputs + i);
        for (int v = 0; v < kPanelVectors; ++v) {
          const Words word = load_words(words + offset / kSteps * kPanel + v * kLanes);
          weights[i][v] = reader.weight(word, offset % kSteps * Math::kInputs + i, v);
        }
      }
      for (int v = 0; v < kPanelVectors; ++v) {
        store(stage + offset * kPanel + v * kLanes,
              operand<Math, false>([&](int i) { return weights[i][v]; }));
      }
    }
  }
};

}  // namespace
}  // namespace tpullm
