// Runs a CUDA kernel on a CPU, as a call from XLA. Each thread is a fibre, which yields where a card would
// wait.
//
// It takes the liberties that a card may take, so that a kernel which counts on luck fails. Blocks, warps and
// lanes run in a shuffled order, and a warp runs all the way to the next barrier before another starts. An
// asynchronous copy spoils its target at once, and lands only when it is awaited. Memory that was never
// written holds NaN.
#include "emulator.h"

#include <dlfcn.h>
#include <ucontext.h>

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace emulator {
namespace {

namespace ffi = xla::ffi;

constexpr size_t STACK_BYTES = 256 << 10;
constexpr int UNWRITTEN = 0xFF;  // NaN in every type of float

enum class State { running, with_warp, at_barrier, finished };

struct Copy {
  void* target;
  const void* source;
  size_t size, group;
};

struct Thread {
  std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
  void* resume_at[5];
  int index;
  State state;
  WarpOperation operation;
  const Operands* operands;
  std::vector<Copy> copies;
  size_t num_groups;
};

struct Launch {
  void (*kernel)(void**);
  std::vector<void*> arrays;
  std::vector<u8> shared;
  Index block;
  Thread* thread;
  void* scheduler[5];
  std::string fault;
};

// Several of XLA's devices may run kernels at once.
thread_local Launch* launch;
thread_local std::deque<Thread> threads;
thread_local std::minstd_rand random_bits;

// swapcontext makes a system call at every switch, which would be nearly all of a kernel's time.
// Without noipa, a caller would expect its registers to outlast a switch.
[[gnu::noinline, gnu::noipa]] void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noinline, gnu::noipa]] void switch_fibres(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void yield(State state) {
  Launch& current = *launch;
  current.thread->state = state;
  switch_fibres(current.thread->resume_at, current.scheduler);
}

void fibre() {
  while (true) {
    yield(State::finished);
    launch->kernel(launch->arrays.data());
  }
}

[[gnu::noinline, gnu::noipa]] void start_fibre(Thread& thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {};
  context.uc_stack.ss_sp = thread.stack.get();
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, fibre, 0);
  launch->thread = &thread;
  if (!__builtin_setjmp(launch->scheduler)) setcontext(&context);
}

bool require(bool condition, const char* fault) {
  if (!condition) launch->fault = fault;
  return condition;
}

bool is_shared_chunk(const void* pointer) {
  const size_t offset = static_cast<const u8*>(pointer) - launch->shared.data();
  const bool is_right =
      offset % 16 == 0 && offset < launch->shared.size() && offset + 16 <= launch->shared.size();
  return require(is_right, "an address is not that of a chunk of shared memory");
}

// ---- A warp's instructions, with the register layouts of the PTX manual

using Lanes = const Operands* [WARP];

void shuffle(Lanes lanes) {
  for (int lane = 0; lane < WARP; ++lane) {
    *static_cast<u32*>(lanes[lane]->results) = lanes[lanes[lane]->inputs[1] % WARP]->inputs[0];
  }
}

void load_matrices(Lanes lanes, bool transposed) {
  for (int matrix = 0; matrix < 4; ++matrix) {
    u16 numbers[8][8];
    for (int row = 0; row < 8; ++row) {
      if (!is_shared_chunk(lanes[8 * matrix + row]->row)) return;
      std::memcpy(numbers[row], lanes[8 * matrix + row]->row, 16);
    }
    for (int lane = 0; lane < WARP; ++lane) {
      auto at = [&](int along) -> u32 {
        return transposed ? numbers[along][lane / 4] : numbers[lane / 4][along];
      };
      static_cast<u32*>(lanes[lane]->results)[matrix] = at(lane % 4 * 2) | at(lane % 4 * 2 + 1) << 16;
    }
  }
}

void mma(Lanes lanes, bool is_bf16) {
  float a[16][16], b[16][8];
  for (int lane = 0; lane < WARP; ++lane) {
    auto number = [&](int first_register, int i) {
      const u16 bits = lanes[lane]->inputs[first_register + i / 2] >> 16 * (i % 2);
      return is_bf16 ? __builtin_bit_cast(float, u32(bits) << 16) : widen_f16(bits);
    };
    const int group = lane / 4, twice_member = lane % 4 * 2;
    for (int i = 0; i < 8; ++i)
      a[group + (i & 2 ? 8 : 0)][twice_member + (i & 1) + (i >= 4 ? 8 : 0)] = number(0, i);
    for (int i = 0; i < 4; ++i) b[twice_member + (i & 1) + (i >= 2 ? 8 : 0)][group] = number(4, i);
  }
  float c[16][8] = {};
  for (int m = 0; m < 16; ++m) {
    for (int k = 0; k < 16; ++k) {
      for (int n = 0; n < 8; ++n) c[m][n] += a[m][k] * b[k][n];
    }
  }
  for (int lane = 0; lane < WARP; ++lane) {
    for (int i = 0; i < 4; ++i) {
      static_cast<float*>(lanes[lane]->results)[i] += c[lane / 4 + (i >= 2 ? 8 : 0)][lane % 4 * 2 + (i & 1)];
    }
  }
}

// ---- The scheduler

// Runs a warp until each of its lanes has finished or waits at a barrier.
void run_warp(int warp) {
  Launch& current = *launch;
  Thread* members[WARP];
  for (int lane = 0; lane < WARP; ++lane) members[lane] = &threads[warp * WARP + lane];
  while (current.fault.empty()) {
    const u32 first = random_bits() >> 8, odd_stride = random_bits() >> 8 | 1;
    for (u32 i = 0; i < WARP; ++i) {
      current.thread = members[(first + i * odd_stride) % WARP];
      if (current.thread->state == State::running)
        switch_fibres(current.scheduler, current.thread->resume_at);
    }
    auto waits_for_warp = [](Thread* thread) { return thread->state == State::with_warp; };
    if (std::none_of(members, members + WARP, waits_for_warp)) return;
    const WarpOperation operation = members[0]->operation;
    Lanes lanes;
    for (int lane = 0; lane < WARP; ++lane) {
      const bool takes_part = waits_for_warp(members[lane]) && members[lane]->operation == operation;
      if (!require(takes_part, "only some of a warp's lanes reached an instruction that needs them all"))
        return;
      lanes[lane] = members[lane]->operands;
      members[lane]->state = State::running;
    }
    if (operation == WarpOperation::shuffle) {
      shuffle(lanes);
    } else if (operation == WarpOperation::mma_f16 || operation == WarpOperation::mma_bf16) {
      mma(lanes, operation == WarpOperation::mma_bf16);
    } else {
      load_matrices(lanes, operation == WarpOperation::load_transposed);
    }
  }
}

std::vector<int> shuffled(int count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random_bits);
  return order;
}

void run_block(int num_threads) {
  std::fill(launch->shared.begin(), launch->shared.end(), UNWRITTEN);
  const auto begin = threads.begin(), end = begin + num_threads;
  for (auto thread = begin; thread != end; ++thread) thread->copies.clear(), thread->num_groups = 0;
  while (launch->fault.empty()) {
    for (auto thread = begin; thread != end; ++thread) thread->state = State::running;
    for (int warp : shuffled(num_threads / WARP)) run_warp(warp);
    const int finished =
        std::count_if(begin, end, [](Thread& thread) { return thread.state == State::finished; });
    if (finished == num_threads || !launch->fault.empty()) return;
    require(finished == 0, "only some of a block's threads reached a barrier");
  }
}

// XLA's arrays lie side by side. With `isolates`, each is copied to where AddressSanitizer knows its bounds.
ffi::Error run(ffi::RemainingArgs inputs, ffi::RemainingRets outputs, std::string_view library,
               int64_t grid_x, int64_t grid_y, int64_t grid_z, int64_t block_x, int64_t shared_mem_bytes,
               bool isolates) {
  void* handle = dlopen(std::string(library).c_str(), RTLD_NOW);
  if (!handle) return ffi::Error::Internal(dlerror());
  Launch current = {};
  launch = &current;
  current.kernel = reinterpret_cast<void (*)(void**)>(dlsym(handle, "emulated_kernel"));
  current.shared.resize(shared_mem_bytes);

  std::map<void*, std::vector<u8>> copies;  // by original, since a result may take an input's memory
  auto add = [&](ffi::AnyBuffer buffer, bool is_result) {
    u8* data = static_cast<u8*>(buffer.untyped_data());
    const auto [entry, is_new] = copies.try_emplace(data);
    if (is_new && is_result) std::memset(data, UNWRITTEN, buffer.size_bytes());
    if (is_new && isolates) entry->second.assign(data, data + buffer.size_bytes());
    current.arrays.push_back(isolates ? entry->second.data() : data);
  };
  for (size_t i = 0; i < inputs.size(); ++i) add(*inputs.get<ffi::AnyBuffer>(i), false);
  for (size_t i = 0; i < outputs.size(); ++i) add(**outputs.get<ffi::AnyBuffer>(i), true);

  std::fenv_t xla_environment;
  std::fegetenv(&xla_environment);
  std::fesetenv(FE_DFL_ENV);  // XLA flushes subnormal numbers to zero, and a card does not
  if (threads.size() < size_t(block_x)) threads.resize(block_x);
  for (int i = 0; i < block_x; ++i) {
    threads[i].index = i;
    start_fibre(threads[i]);
  }
  for (int block : shuffled(grid_x * grid_y * grid_z)) {
    current.block = {int(block % grid_x), int(block / grid_x % grid_y), int(block / (grid_x * grid_y))};
    run_block(block_x);
  }
  std::fesetenv(&xla_environment);
  for (size_t i = 0; i < outputs.size(); ++i) {
    void* data = (*outputs.get<ffi::AnyBuffer>(i))->untyped_data();
    std::copy(copies[data].begin(), copies[data].end(), static_cast<u8*>(data));
  }
  return current.fault.empty() ? ffi::Error::Success()
                               : ffi::Error::Internal("emulated CUDA: " + current.fault);
}

}  // namespace

Index thread_index() { return {launch->thread->index, 0, 0}; }
Index block_index() { return launch->block; }
u8* shared_memory() { return launch->shared.data(); }
void synchronize() { yield(State::at_barrier); }

void with_warp(WarpOperation operation, const Operands& operands) {
  launch->thread->operation = operation;
  launch->thread->operands = &operands;
  yield(State::with_warp);
}

void copy_async(void* target, const void* source, bool real) {
  const bool is_aligned = reinterpret_cast<uintptr_t>(source) % 16 == 0;
  if (!is_shared_chunk(target) || !require(is_aligned, "a copy's source is not aligned")) return;
  std::memset(target, UNWRITTEN, 16);
  launch->thread->copies.push_back({target, source, real ? 16u : 0u, launch->thread->num_groups});
}

void commit_copies() { ++launch->thread->num_groups; }

void await_copies(int pending) {
  Thread& thread = *launch->thread;
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group + pending < thread.num_groups; ++copy) {
    std::memset(copy->target, 0, 16);
    std::memcpy(copy->target, copy->source, copy->size);
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

float widen_f16(u16 bits) {
  const float size = __builtin_bit_cast(float, u32(bits & 0x7FFF) << 13) * 0x1p112f;
  const float value = size < 0x1p16f ? size : bits & 0x3FF ? NAN : INFINITY;
  return bits >> 15 ? -value : value;
}

u16 round_to_f16(float x) {
  const u16 sign = std::signbit(x) << 15;
  if (!(std::fabs(x) < 65520)) return sign | (std::isnan(x) ? 0x7FFF : 0x7C00);
  const int exponent = std::max(std::ilogb(x), -14);
  return sign | (((exponent + 14) << 10) + int(std::nearbyint(std::ldexp(std::fabs(x), 10 - exponent))));
}

}  // namespace emulator

XLA_FFI_DEFINE_HANDLER_SYMBOL(tpullm_emulate_cuda, emulator::run,
                              xla::ffi::Ffi::Bind()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("library")
                                  .Attr<int64_t>("grid_x")
                                  .Attr<int64_t>("grid_y")
                                  .Attr<int64_t>("grid_z")
                                  .Attr<int64_t>("block_x")
                                  .Attr<int64_t>("shared_mem_bytes")
                                  .Attr<bool>("isolates"));
