// Checks a step's attention, writes its keys and values, and sorts its queries into teams.
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "jobs.h"
#include "pool.h"

namespace tpullm {
namespace {

// In query heads. More would hardly read less, and would leave the L2 cache.
constexpr Size kTeamRows = 96;

constexpr Dtypes kCacheBits = {Dtype::kUint32, Dtype::kUint16, Dtype::kUint8};

// The first and the last position that each token sees.
struct Reach {
  const std::int32_t *first_visible, *last_visible;

  Size first_key(Size token, Size position, Size lowest) const {
    const Size first = first_visible[token];
    if (first < lowest || first > position) {
      refuse("the token at %ld cannot see from %ld", long(position), long(first));
    }
    return first;
  }

  Size stop_key(const Sequence& sequence, Size token, Size position) const {
    const Size last = last_visible[token];
    if (last < position || last >= sequence.stop) {
      refuse("the token at %ld of %ld cannot see up to %ld", long(position), long(sequence.stop), long(last));
    }
    return last + 1;
  }
};

// Each row of `table` is a sequence's number of new tokens, its length with them, and its blocks.
std::vector<Sequence> sequences_of(const Array& table, Size tokens, const AttentionJob& job, Reach reach) {
  const Size width = table.shape[1] - 2;
  if (width < 1) refuse("the table has no room for blocks");
  std::vector<Sequence> sequences;
  for (Size row = 0, token = 0; row < table.shape[0]; ++row) {
    const std::int32_t* entry = table.as<std::int32_t>() + row * table.shape[1];
    const Size count = entry[0], length = entry[1];
    if (count < 0 || count > length || count > tokens - token || length > width * job.block_size) {
      refuse("row %ld has %ld new tokens of %ld, but the step has room for %ld and the table for %ld",
             long(row), long(count), long(length), long(tokens - token), long(width * job.block_size));
    }
    if (!count) continue;
    const Sequence sequence{entry + 2, token, length - count, length,
                            reach.first_key(token, length - count, 0)};
    for (Size i = 0, used = divide_up(length, job.block_size); i < used; ++i) {
      if (sequence.blocks[i] < 0 || sequence.blocks[i] >= job.num_blocks) {
        refuse("row %ld has block %d, and the pool has %ld blocks", long(row), sequence.blocks[i],
               long(job.num_blocks));
      }
    }
    sequences.push_back(sequence);
    token += count;
  }
  return sequences;
}

std::uint32_t bits_of(float value) {
  std::uint32_t bits;
  std::memcpy(&bits, &value, 4);
  return bits;
}

float read(const Array& array, Size index) {
  if (array.dtype == Dtype::kFloat32) return array.as<float>()[index];
  const std::uint32_t bits = std::uint32_t(array.as<std::uint16_t>()[index]) << 16;
  float value;
  std::memcpy(&value, &bits, 4);
  return value;
}

// Drops the low bits, rounding to even.
std::uint32_t shortened(std::uint32_t bits, int dropped) {
  return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

template <class Bits>
Bits stored(float value) {
  if constexpr (sizeof(Bits) == 4) return bits_of(value);
  if (std::isnan(value)) return sizeof(Bits) == 2 ? Bits(0x7fc0) : 0x7f;
  if constexpr (sizeof(Bits) == 2) return shortened(bits_of(value), 16);
  const float size = std::min(std::abs(value), 448.f);
  const std::uint32_t code =
      size < 0x1p-6f ? std::lrint(size * 512) : shortened(bits_of(size), 20) - (120 << 3);
  return code | (bits_of(value) >> 24 & 0x80);
}

template <class Bits, class Place>
void write_head(const Array& from, Size first, Size count, float scale, Bits* to, Place place) {
  if (scale == 1 && bytes_of(from.dtype) == sizeof(Bits)) {
    const Bits* bits = from.as<Bits>() + first;
    for (Size i = 0; i < count; ++i) to[place(i)] = bits[i];
  } else {
    for (Size i = 0; i < count; ++i) to[place(i)] = stored<Bits>(read(from, first + i) / scale);
  }
}

template <class Bits>
void write(const AttentionJob& job, const Array& k, const Array& v, float k_scale) {
  static constexpr Size kPair = sizeof(Bits) < 4 ? 2 : 1;
  const Size size = job.head_dim, cycles = job.teams[job.num_teams] * job.kv_heads * size * 16;
  parallel(job.kv_heads * job.num_teams, cycles, [&](Size task) {
    const Size head = task / job.num_teams, team = task % job.num_teams;
    for (Size i = job.teams[team]; i < job.teams[team + 1]; ++i) {
      const Query& query = job.queries[i];
      const Size position = query.position, slot = position % job.block_size;
      const Size first = (query.token * job.kv_heads + head) * size;
      Bits* page = reinterpret_cast<Bits*>(job.page(head, query.sequence->blocks[position / job.block_size]));
      Bits* key = page + slot * kPair;
      Bits* value = page + job.part_size() + slot / kPair * kPair * size + slot % kPair;
      const auto in_key = [stride = job.block_size * kPair](std::size_t d) {
        return d / kPair * stride + d % kPair;
      };
      write_head(k, first, size, k_scale, key, in_key);
      if (!job.latent) write_head(v, first, size, job.v_scale, value, [](Size d) { return d * kPair; });
      if (size % kPair) key[in_key(size)] = 0;
    }
  });
}

// Sequences with the same first blocks become neighbours, and neighbours that share keys join one team.
void form_teams(std::vector<Sequence>& sequences, const AttentionJob& job, Reach reach, Size largest,
                std::vector<Query>& queries, std::vector<Size>& teams) {
  std::sort(sequences.begin(), sequences.end(), [&](const Sequence& a, const Sequence& b) {
    return std::lexicographical_compare(a.blocks, a.blocks + a.start / job.block_size, b.blocks,
                                        b.blocks + b.start / job.block_size);
  });
  const Sequence* last = nullptr;
  for (const Sequence& sequence : sequences) {
    const bool joins =
        last && share_keys(*last, sequence, round_up(most(last->first_key, sequence.first_key), kKeys),
                           job.block_size);
    for (Size position = sequence.start; position < sequence.stop; ++position) {
      const Size index = queries.size();
      if ((position == sequence.start && !joins) || index - teams.back() == largest) teams.push_back(index);
      const Size token = sequence.first_token + position - sequence.start;
      const Size lowest = position == sequence.start ? 0 : queries.back().first_key;
      queries.push_back({&sequence, token, position, reach.first_key(token, position, lowest),
                         reach.stop_key(sequence, token, position)});
    }
    last = &sequence;
  }
  teams.push_back(queries.size());
}

float scalar(const Call& call, const char* name) {
  const Array value = call.optional(name, {Dtype::kFloat32}, {});
  return value ? *value.as<float>() : 1;
}

}  // namespace

bool share_keys(const Sequence& a, const Sequence& b, Size first, Size block_size) {
  if (first < most(a.first_key, b.first_key) || first + kKeys > least(a.start, b.start)) return false;
  const Size block = first / block_size, stop = divide_up(first + kKeys, block_size);
  return std::equal(a.blocks + block, a.blocks + stop, b.blocks + block);
}

// A pool may start as anything. Left unwritten, it takes no time to make and no memory until it is used.
void reserve(const Call& call, const Level&) {
  [[maybe_unused]] const Array cache = call.array(
      "cache", {Dtype::kUint32, Dtype::kUint16, Dtype::kUint8, Dtype::kFloat32}, {kAny, kAny, kAny, kAny});
#ifdef MADV_HUGEPAGE
  constexpr Size kPage = 1 << 16;
  const Size bytes =
      cache.shape[0] * cache.shape[1] * cache.shape[2] * cache.shape[3] * bytes_of(cache.dtype);
  const Size skip = -reinterpret_cast<std::uintptr_t>(cache.data) % kPage;
  if (bytes > 32 * kPage) madvise(cache.as<char>() + skip, (bytes - skip) / kPage * kPage, MADV_HUGEPAGE);
#endif
}

void attention(const Call& call, const Level& level) {
  AttentionJob job{};
  job.q = call.array("q", kFloats, {kAny, kAny, kAny});
  const Size tokens = job.q.shape[0], heads = job.q.shape[1], size = job.head_dim = job.q.shape[2];
  const Size latent = call.integer("latent", 0, size);
  job.latent = latent, job.value_dim = latent ? latent : size;
  job.out = call.array("out", {job.q.dtype}, {tokens, heads, job.value_dim});
  job.block_size = call.integer("block_size", 1, kLargest);
  job.cache = call.array("new_cache", kCacheBits, {kAny, kAny, job.parts(), job.part_size()});
  job.kv_heads = job.cache.shape[0], job.num_blocks = job.cache.shape[1], job.group = heads / job.kv_heads;
  if (call.array("cache", kCacheBits, {kAny, kAny, kAny, kAny}).data != job.cache.data) {
    refuse("the cache must be updated in place");
  }
  if (heads % job.kv_heads) refuse("%ld heads cannot share %ld KV heads", long(heads), long(job.kv_heads));
  const Array k = call.array("k", kFloats, {tokens, job.kv_heads, size});
  const Array v = latent ? Array{} : call.array("v", kFloats, {tokens, job.kv_heads, size});
  const float k_scale = scalar(call, "k_scale");
  job.scale = call.number("scale") * k_scale, job.v_scale = scalar(call, "v_scale");
  job.soft_cap = call.number("soft_cap");
  job.sinks = call.optional("sinks", {Dtype::kFloat32}, {heads}).as<float>();
  const Reach reach{call.array("first_visible", {Dtype::kInt32}, {tokens}).as<std::int32_t>(),
                    call.array("last_visible", {Dtype::kInt32}, {tokens}).as<std::int32_t>()};
  std::vector<Sequence> sequences =
      sequences_of(call.array("table", {Dtype::kInt32}, {kAny, kAny}), tokens, job, reach);

  Size live = 0;
  for (const Sequence& sequence : sequences) {
    live += sequence.stop - sequence.start;
    job.cycles += (sequence.stop - sequence.start) * (sequence.stop - sequence.first_key) * heads * size / 4;
  }
  const Size for_each_thread = most(8, live * job.kv_heads / (2 * num_threads()));
  std::vector<Query> queries;
  std::vector<Size> teams;
  queries.reserve(live);
  form_teams(sequences, job, reach, least(divide_up(kTeamRows, job.group), for_each_thread), queries, teams);
  job.queries = queries.data(), job.teams = teams.data(), job.num_teams = teams.size() - 1;

  if (job.cache.dtype == Dtype::kUint32) write<std::uint32_t>(job, k, v, k_scale);
  if (job.cache.dtype == Dtype::kUint16) write<std::uint16_t>(job, k, v, k_scale);
  if (job.cache.dtype == Dtype::kUint8) write<std::uint8_t>(job, k, v, k_scale);
  const bool narrow = job.q.dtype == Dtype::kBfloat16 && job.cache.dtype != Dtype::kUint32;
  (narrow ? level.narrow_attention : level.attention)(job);
  const Size token_bytes = heads * job.value_dim * bytes_of(job.out.dtype);
  std::memset(job.out.as<char>() + live * token_bytes, 0, (tokens - live) * token_bytes);
}

}  // namespace tpullm
