// bfloat16 weights in 12 bits, with no loss.
//
// A bfloat16's high byte is its sign and seven bits of its exponent, and neighbouring weights use few of
// those values. So a row of a panel's words is stored as its 64 low bytes, and then a 4-bit code for each
// high byte: the sign, and how far the rest lies above its segment's base. A row with a weight that has no
// code stays as it is. Readers get the same words back either way, so packing never changes a result.
#pragma once

#include "call.h"

namespace tpullm {

constexpr Size kSegmentRows = 64, kStartBytes = 32;
constexpr Size kPlainRowBytes = 128, kLowBytes = 64, kCompactRowBytes = 96;

// Up to kSegmentRows rows of one panel.
struct __attribute__((packed, aligned(4))) Segment {
  std::uint64_t plain_rows;  // a bit for each row that stayed as it is
  std::uint32_t start;       // in units of kStartBytes, from the first segment's
  std::uint32_t base;

  bool is_plain(Size row) const { return plain_rows >> row & 1; }
  Size row_bytes(Size row) const { return is_plain(row) ? kPlainRowBytes : kCompactRowBytes; }
};

// Where the low bytes of a row's `word`-th word begin. In this order, interleaving them with the high bytes
// gives whole vectors of any width. The codes follow in the same order, in the low halves of 32 bytes and
// then in the high halves.
constexpr Size low_bytes_of(Size word) { return word % 16 / 4 * 16 + word / 16 * 8 + word % 4 * 2; }

// A stack of matrices: the segments of every panel, and then their rows, end to end. Its array would hold it
// if every row stayed plain, so that its shape owes nothing to the weights. The rest is never touched.
struct CompactMatrix {
  Segment* segments;
  std::uint8_t* rows;
  Size count, words, segments_in_a_panel, capacity;

  // The array "weight", whose matrices have `panels` panels of `words` rows.
  static CompactMatrix of(const Call& call, Size panels, Size words);

  // A segment's first row. The segment may hold anything, so it is checked.
  const std::uint8_t* rows_of(const Segment& segment, Size num_rows) const {
    if (segment.start * kStartBytes + num_rows * kPlainRowBytes > capacity)
      refuse("weight has a segment that ends outside it");
    return rows + segment.start * kStartBytes;
  }
};

}  // namespace tpullm
