// Packs bfloat16 matrices as compact.h describes, unpacks them, and looks up their rows.
#include <algorithm>
#include <cstring>

#include "jobs.h"
#include "pool.h"

namespace tpullm {
namespace {

using Weight = std::uint16_t;

constexpr Size kRowWeights = 2 * kPanel, kSegmentInputs = 2 * kSegmentRows;
constexpr unsigned kLargestStep = 7;  // above the base

// A segment as its matrix has it, with zeros for padding.
using Patch = Weight[kPanel][kSegmentInputs];

Size words_for(Size inputs) { return round_up(inputs, kGroup) / 2; }

// The two layouts of a stack. The plain one is [matrices, parts, outputs, inputs].
class Layouts {
 public:
  explicit Layouts(const Call& call)
      : plain_(call.array("plain", {Dtype::kBfloat16}, {kAny, kAny, kAny, kAny})),
        parts_(plain_.shape[1]),
        outputs_(plain_.shape[2]),
        inputs_(plain_.shape[3]),
        panels_(parts_ * divide_up(outputs_, kPanel)),
        compact(CompactMatrix::of(call, panels_, words_for(inputs_))) {
    if (compact.count != plain_.shape[0]) refuse("plain and weight must have as many matrices");
  }

  Size num_segments() const { return compact.count * panels_ * compact.segments_in_a_panel; }
  Size rows_in(Size index) const { return least(kSegmentRows, compact.words - first_input(index) / 2); }

  template <class Visit>
  void for_segments(const Visit& visit) const {
    const Size each = compact.segments_in_a_panel;
    parallel(num_segments() / each, num_segments() * Size(sizeof(Patch)), [&](Size panel) {
      for (Size index = panel * each; index < (panel + 1) * each; ++index) visit(index);
    });
  }

  void read(Size index, Patch& patch) const {
    std::memset(patch, 0, sizeof patch);
    for_outputs(index, [&](Size i, Weight* plain, Size bytes) { std::memcpy(patch[i], plain, bytes); });
  }

  void write(Size index, const Patch& patch) const {
    for_outputs(index, [&](Size i, Weight* plain, Size bytes) { std::memcpy(plain, patch[i], bytes); });
  }

 private:
  Size first_input(Size index) const { return index % compact.segments_in_a_panel * kSegmentInputs; }

  template <class Visit>
  void for_outputs(Size index, const Visit& visit) const {
    const Size matrix = index / compact.segments_in_a_panel / panels_;
    const Size panel = index / compact.segments_in_a_panel % panels_, first = panel / parts_ * kPanel;
    const Size row = (matrix * parts_ + panel % parts_) * outputs_ + first, input = first_input(index);
    const Size bytes = least(kSegmentInputs, inputs_ - input) * sizeof(Weight);
    for (Size i = 0; i < least(kPanel, outputs_ - first); ++i)
      visit(i, plain_.as<Weight>() + (row + i) * inputs_ + input, bytes);
  }

  const Array plain_;
  const Size parts_, outputs_, inputs_, panels_;

 public:
  const CompactMatrix compact;
};

// The codes reach down from the largest weight, since few weights are 2^14 times smaller than that.
Segment measured(const Patch& patch, Size rows) {
  std::int16_t smallest[kSegmentInputs], largest[kSegmentInputs] = {};
  std::fill_n(smallest, kSegmentInputs, 0x7fff);
  for (const auto& output : patch) {
    for (Size i = 0; i < kSegmentInputs; ++i) {
      const std::int16_t size = output[i] & 0x7fff;
      smallest[i] = smallest[i] < size ? smallest[i] : size;
      largest[i] = largest[i] > size ? largest[i] : size;
    }
  }
  const int base =
      most(*std::max_element(largest, largest + kSegmentInputs) >> 8, kLargestStep) - kLargestStep;
  Segment segment{0, 0, unsigned(base)};
  for (Size row = 0; row < rows; ++row) {
    const bool is_plain = least(smallest[2 * row], smallest[2 * row + 1]) >> 8 < base;
    segment.plain_rows |= std::uint64_t(is_plain) << row;
  }
  return segment;
}

Size bytes_in(const Segment& segment, Size rows) {
  const Size plain = __builtin_popcountll(segment.plain_rows);
  return plain * kPlainRowBytes + (rows - plain) * kCompactRowBytes;
}

void encode(const Patch& patch, Size row, const Segment& segment, std::uint8_t* to) {
  if (segment.is_plain(row)) {
    for (Size word = 0; word < kPanel; ++word) std::memcpy(to + 4 * word, &patch[word][2 * row], 4);
    return;
  }
  Weight weights[kRowWeights];
  _Pragma("GCC unroll 32") for (Size word = 0; word < kPanel; ++word) {
    std::memcpy(weights + low_bytes_of(word), &patch[word][2 * row], 4);
  }
  std::uint8_t bytes[kCompactRowBytes], codes[kRowWeights];
  for (Size i = 0; i < kRowWeights; ++i) {
    const std::uint8_t high = weights[i] >> 8;
    bytes[i] = weights[i], codes[i] = ((high & 0x7f) - segment.base) | (high & 0x80) >> 4;
  }
  for (Size i = 0; i < kPanel; ++i) bytes[kLowBytes + i] = codes[i] | codes[kPanel + i] << 4;
  std::memcpy(to, bytes, sizeof bytes);
}

Weight restored(std::uint8_t low, std::uint8_t code, std::uint8_t base) {
  return low | std::uint8_t((base + (code & kLargestStep)) | (code & 8) << 4) << 8;
}

void decode(const std::uint8_t* from, Size row, const Segment& segment, Patch& patch) {
  if (segment.is_plain(row)) {
    for (Size word = 0; word < kPanel; ++word) std::memcpy(&patch[word][2 * row], from + 4 * word, 4);
    return;
  }
  Weight weights[kRowWeights];
  for (Size i = 0; i < kPanel; ++i) {
    weights[i] = restored(from[i], from[kLowBytes + i], segment.base);
    weights[kPanel + i] = restored(from[kPanel + i], from[kLowBytes + i] >> 4, segment.base);
  }
  _Pragma("GCC unroll 32") for (Size word = 0; word < kPanel; ++word) {
    std::memcpy(&patch[word][2 * row], weights + low_bytes_of(word), 4);
  }
}

// The `half`-th weight of one word of a row.
Weight weight_in(const std::uint8_t* from, Size row, const Segment& segment, Size word, Size half) {
  if (segment.is_plain(row)) return from[4 * word + 2 * half] | from[4 * word + 2 * half + 1] << 8;
  const Size i = low_bytes_of(word) + half;
  return restored(from[i], from[kLowBytes + i % kPanel] >> i / kPanel * 4, segment.base);
}

}  // namespace

CompactMatrix CompactMatrix::of(const Call& call, Size panels, Size words) {
  const Size segments = divide_up(words, kSegmentRows);
  const Size index_bytes = round_up(panels * segments * sizeof(Segment), 64);
  const Size row_bytes = panels * words * kPlainRowBytes;
  const Array weight = call.array("weight", {Dtype::kUint32}, {kAny, (index_bytes + row_bytes) / 4});
  const Size count = weight.shape[0];
  if (count * row_bytes / kStartBytes >> 32) refuse("a device's share of a matrix must be under 128 GiB");
  std::uint8_t* const rows = weight.as<std::uint8_t>() + count * index_bytes;
  return {weight.as<Segment>(), rows, count, words, segments, count * row_bytes};
}

void pack(const Call& call, const Level&) {
  const Layouts layouts(call);
  const CompactMatrix& compact = layouts.compact;
  std::uint32_t& used = *call.array("used_lines", {Dtype::kUint32}, {}).as<std::uint32_t>();
  layouts.for_segments([&](Size index) {
    Patch patch;
    layouts.read(index, patch);
    compact.segments[index] = measured(patch, layouts.rows_in(index));
  });
  Size end = 0;
  for (Size index = 0; index < layouts.num_segments(); ++index) {
    compact.segments[index].start = end / kStartBytes;
    end += bytes_in(compact.segments[index], layouts.rows_in(index));
  }
  layouts.for_segments([&](Size index) {
    Patch patch;
    layouts.read(index, patch);
    const Segment segment = compact.segments[index];
    std::uint8_t* to = compact.rows + segment.start * kStartBytes;
    for (Size row = 0, rows = layouts.rows_in(index); row < rows; to += segment.row_bytes(row++))
      encode(patch, row, segment, to);
  });
  used = divide_up(compact.rows + end - reinterpret_cast<std::uint8_t*>(compact.segments), 64);
}

void unpack(const Call& call, const Level&) {
  const Layouts layouts(call);
  layouts.for_segments([&](Size index) {
    const Segment segment = layouts.compact.segments[index];
    const Size rows = layouts.rows_in(index);
    const std::uint8_t* from = layouts.compact.rows_of(segment, rows);
    Patch patch;
    for (Size row = 0; row < rows; from += segment.row_bytes(row++)) decode(from, row, segment, patch);
    layouts.write(index, patch);
  });
}

// An id outside the matrix gives the nearest row, since a device is also asked for other devices' ids.
void lookup(const Call& call, const Level&) {
  const Array y = call.array("y", {Dtype::kBfloat16}, {kAny, kAny});
  const Size tokens = y.shape[0], inputs = y.shape[1], outputs = call.integer("outputs", 1, kLargest);
  const std::int32_t* ids = call.array("ids", {Dtype::kInt32}, {tokens}).as<std::int32_t>();
  const CompactMatrix table = CompactMatrix::of(call, divide_up(outputs, kPanel), words_for(inputs));
  parallel(tokens, tokens * inputs * 8, [&](Size token) {
    const Size id = std::clamp<Size>(ids[token], 0, outputs - 1);
    for (Size first = 0; first < inputs; first += kSegmentInputs) {
      const Segment segment =
          table.segments[id / kPanel * table.segments_in_a_panel + first / kSegmentInputs];
      const Size count = least(kSegmentInputs, inputs - first);
      const std::uint8_t* from = table.rows_of(segment, divide_up(count, 2));
      for (Size i = 0; i < count; ++i) {
        y.as<Weight>()[token * inputs + first + i] = weight_in(from, i / 2, segment, id % kPanel, i % 2);
        if (i % 2) from += segment.row_bytes(i / 2);
      }
    }
  });
}

}  // namespace tpullm
