// Writes out a quantized matrix in 16 bits. A thread block takes an output, and a thread 8 weights at a time.
#include "dequantize.h"

constexpr int WORDS = 8 * BITS / 32;
static_assert(sizeof(T) == 2 && INPUTS % 8 == 0 && GROUP_SIZE % 8 == 0);

// `after` is not read. It keeps XLA from writing out every layer's matrices before it needs the first.
KERNEL dequantize(const T* after, const Code* __restrict__ weight, const Scale* __restrict__ scale,
                  const u8* __restrict__ zero, T* __restrict__ values) {
  const i64 output = blockIdx.x;
  const u32* const codes = reinterpret_cast<const u32*>(weight) + output * (INPUTS * BITS / 32);
#pragma unroll 4
  for (int input = 8 * threadIdx.x; input < INPUTS; input += 8 * THREADS) {
    Chunk span = {}, result;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) span.words[i] = codes[input / 8 * WORDS + i];
    const Group group = prepared(stored_group(scale, zero, output, input));
#pragma unroll
    for (int i = 0; i < 4; ++i) result.words[i] = weight_pair<T>(span, 2 * i, group).bits;
    *reinterpret_cast<Chunk*>(values + output * INPUTS + input) = result;
  }
}
