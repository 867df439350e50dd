// What this CPU can do at best: bytes read a second, and FLOPs a second. ceilings.py builds and runs it.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include "simd/vectors.h"

#ifdef __x86_64__
#define VECTOR_REGISTER "v"
#else
#define VECTOR_REGISTER "w"
#endif

using namespace tpullm;

namespace {

volatile float sink;

template <class Work>
double fastest(int threads, const Work& work) {
  double best = 1e30;
  for (int repeat = 0; repeat < 8; ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> team;
    for (int i = 0; i < threads; ++i) team.emplace_back(work, i);
    for (std::thread& thread : team) thread.join();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

// The best of several ways to read memory that no cache can hold.
double bandwidth(int threads) {
  const Size each = Size(1) << 26, bytes = threads * each * sizeof(float);
  float* memory = static_cast<float*>(std::aligned_alloc(1 << 21, bytes));
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  std::memset(memory, 1, bytes);
  double best = 1e30;
  for (const Size streams : {1, 2, 4, 8}) {
    for (const Size ahead : {0, 256, 1024}) {
      const double seconds = fastest(threads, [&](int thread) {
        const Size length = each / streams;
        Words seen{};
        for (const float *at = memory + thread * each, *end = at + length; at < end; at += 16) {
          for (Size s = 0; s < streams; ++s) {
            if (ahead) __builtin_prefetch(at + s * length + ahead, 0, 2);
            UNROLL for (int i = 0; i < 16; i += kLanes) seen |= Words(load(at + s * length + i));
          }
        }
        sink = seen[0];
      });
      best = std::min(best, seconds);
    }
  }
  std::free(memory);
  return bytes / best;
}

// Multiply-adds that wait for neither memory nor each other.
template <class Math>
double flops(int threads) {
  constexpr Size kSums = kTileRows * kTileVectors, kSteps = 1 << 23;
  const double seconds = fastest(threads, [](int) {
    Floats sums[kSums] = {};
    Words operand = Words(splat(.5f));
    for (Size step = 0; step < kSteps; ++step) {
      UNROLL for (Floats& sum : sums) {
        asm volatile("" : "+" VECTOR_REGISTER(operand));
        sum = Math::step(sum, operand, operand);
      }
    }
    UNROLL for (const Floats& sum : sums) sink = sum[0];
  });
  return 2. * Math::kInputs * kLanes * kSums * kSteps * threads / seconds;
}

}  // namespace

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  double fastest_flops = flops<Wide>(threads);
#ifdef TPULLM_NARROW
  fastest_flops = std::max(fastest_flops, flops<Narrow>(threads));
#endif
  std::printf("%g %g\n", bandwidth(threads), fastest_flops);
}
