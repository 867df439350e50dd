// Reads a panel's rows of words from memory, in order. Panels are numbered through the whole stack.
#pragma once

#include "tile.h"

namespace tpullm {
namespace {

using PanelRow = Words[kPanelVectors];

class PlainStream {
 public:
  static constexpr Size kRowBytes = kPlainRowBytes;

  // It may be past the last panel, as the address of a prefetch may.
  static INLINE const void* address(const MatmulJob& job, Size panel, Size row) {
    return job.weight + (panel * job.words + row) * kPanel;
  }

  PlainStream() = default;
  INLINE PlainStream(const MatmulJob& job, Size panel, Size row)
      : at(static_cast<const std::uint8_t*>(address(job, panel, row))) {}

  INLINE void begin_segment(const MatmulJob&, Size) {}

  INLINE void read(PanelRow& row) {
    UNROLL for (int v = 0; v < kPanelVectors; ++v) row[v] =
        load_words(reinterpret_cast<const Word*>(at) + v * kLanes);
    at += kRowBytes;
  }

  const std::uint8_t* at;
};

// Restores the rows that compact.h describes.
class CompactStream {
 public:
  static constexpr Size kRowBytes = kCompactRowBytes + 1;  // about one row in a hundred is plain

  static INLINE const void* address(const MatmulJob& job, Size panel, Size row) {
    const CompactMatrix& matrix = job.compact;
    if (panel >= matrix.count * job.panels) return matrix.rows;
    return matrix.rows + first_segment(job, panel, row)->start * kStartBytes;
  }

  CompactStream() = default;
  INLINE CompactStream(const MatmulJob& job, Size panel, Size row) : next_(first_segment(job, panel, row)) {}

  // Before every kSegmentRows rows, or the `num_rows` that are left.
  INLINE void begin_segment(const MatmulJob& job, Size num_rows) {
    __builtin_prefetch(next_ + 2 * job.compact.segments_in_a_panel + 8);
    const Segment& segment = *next_++;
    at = job.compact.rows_of(segment, num_rows), plain_rows_ = segment.plain_rows;
    Words steps{};
    UNROLL for (int i = 0; i < kLanes; ++i) steps[i] =
        (i % 2 ? 0x07060504 : 0x03020100) | (i & 2 ? 0x80808080 : 0);
    high_bytes_ = steps + segment.base * 0x01010101;
  }

  INLINE void read(PanelRow& row) {
    const Word* const words = reinterpret_cast<const Word*>(at);
    if (__builtin_expect(plain_rows_ & 1, 0)) {
      UNROLL for (int v = 0; v < kPanelVectors; ++v) row[v] = load_words(words + v * kLanes);
      at += kPlainRowBytes;
    } else {
      UNROLL for (int i = 0; i < kPanelVectors / 2; ++i) {
        const Words low = load_words(words + i * kLanes);
        const Words high = looked_up(high_bytes_, codes_of(at + kLowBytes, i) & 0x0f0f0f0f);
        row[i] = interleaved(low, high, 0), row[kPanelVectors / 2 + i] = interleaved(low, high, 1);
      }
      at += kCompactRowBytes;
    }
    plain_rows_ >>= 1;
  }

  const std::uint8_t* at = nullptr;

 private:
  static INLINE const Segment* first_segment(const MatmulJob& job, Size panel, Size row) {
    return job.compact.segments + panel * job.compact.segments_in_a_panel + row / kSegmentRows;
  }

  const Segment* next_;
  std::uint64_t plain_rows_ = 0;
  Words high_bytes_{};  // by code
};

}  // namespace
}  // namespace tpullm
