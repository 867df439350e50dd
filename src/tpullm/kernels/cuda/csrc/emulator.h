// What the emulator offers to a kernel that was compiled for a CPU.
#pragma once

#include "numbers.h"

namespace emulator {

struct Index {
  int x, y, z;
};

enum class WarpOperation { shuffle, load_matrices, load_transposed, mma_f16, mma_bf16 };

// One lane's side of an instruction that a whole warp takes part in.
struct Operands {
  u32 inputs[6];
  const void* row;
  void* results;
};

// These three do not change during one thread's call of a kernel.
[[gnu::const]] Index thread_index();
[[gnu::const]] Index block_index();
[[gnu::const]] u8* shared_memory();
void synchronize();
void with_warp(WarpOperation operation, const Operands& operands);
void copy_async(void* target, const void* source, bool real);
void commit_copies();
void await_copies(int pending);
float widen_f16(u16 bits);
u16 round_to_f16(float x);

}  // namespace emulator
