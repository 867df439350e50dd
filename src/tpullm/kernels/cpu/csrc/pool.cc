// Each thread starts on a run of tasks of its own, which keeps its reads in one stream, and then helps with
// the others' runs. The caller never waits for a thread that has not joined, so a busy core only costs its
// share. A caller that finds the pool in use works alone.
#include "pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <exception>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

#ifdef __linux__
#include <sys/mman.h>
#endif
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace tpullm {
namespace {

// Longer than the gaps between a step's kernels, since waking a thread costs as much as a small matmul.
constexpr std::chrono::microseconds kSpin{300};
// A smaller share of a job would not repay handing it to another thread.
constexpr Size kLeastCycles = 4000;
// XLA runs independent calls at once. One that finds the threads busy runs alone, unless it is this long.
constexpr Size kWorthWaiting = 500'000;

// Every thread must round alike, and denormals are slow. XLA treats them as zero too.
class FlushedDenormals {
 public:
  FlushedDenormals() : before_(read()) { write(before_ | kFlush); }
  ~FlushedDenormals() { write(before_); }

 private:
#ifdef __x86_64__
  static constexpr std::uint64_t kFlush = 0x8040;
  static std::uint64_t read() { return _mm_getcsr(); }
  static void write(std::uint64_t flags) { _mm_setcsr(flags); }
#else
  static constexpr std::uint64_t kFlush = 1 << 24;
  static std::uint64_t read() {
    std::uint64_t flags;
    asm volatile("mrs %0, fpcr" : "=r"(flags));
    return flags;
  }
  static void write(std::uint64_t flags) { asm volatile("msr fpcr, %0" : : "r"(flags)); }
#endif
  std::uint64_t before_;
};

// Spins briefly, and then offers the core to whoever else wants it.
template <class Condition>
bool soon(const Condition& condition) {
  for (int i = 0; i < 64; ++i) {
    if (condition()) return true;
#ifdef __x86_64__
    _mm_pause();
#else
    asm volatile("isb");
#endif
  }
  std::this_thread::yield();
  return false;
}

class Pool {
 public:
  explicit Pool(int size) : size_(size), runs_(new Run[size]) {
    try {
      for (int index = 1; index < size; ++index) std::thread(&Pool::serve, this, index).detach();
    } catch (const std::system_error&) {  // those that did start take over the runs of the rest
    }
  }

  bool try_run(bool waits, Size count, int threads, void (*run)(const void*, Size), const void* context) {
    const auto claim = waits ? std::unique_lock(in_use_) : std::unique_lock(in_use_, std::try_to_lock);
    if (!claim) return false;
    run_ = run, context_ = context, failure_ = nullptr;
    num_runs_ = least(size_, threads);
    for (int i = 0; i < num_runs_; ++i) {
      runs_[i].next.store(count * i / num_runs_, std::memory_order_relaxed);
      runs_[i].stop = count * (i + 1) / num_runs_;
    }
    open_job_ = ++num_jobs_;
    if (sleeping_) {
      const std::lock_guard lock(mutex_);
      wake_.notify_all();
    }
    work(0);
    open_job_ = 0;
    while (!soon([&] { return joined_ == 0; })) continue;
    if (failure_) std::rethrow_exception(failure_);
    return true;
  }

 private:
  struct alignas(128) Run {
    std::atomic<Size> next;
    Size stop;
  };

  void serve(int index) {
    const FlushedDenormals flushed;
    for (Size job = 0;;) {
      job = next_job(job);
      ++joined_;
      if (open_job_ == job && index < num_runs_) work(index);
      --joined_;
    }
  }

  Size next_job(Size last) {
    Size job;
    const auto opened = [&] { return (job = open_job_) > last; };
    for (;;) {
      const auto deadline = std::chrono::steady_clock::now() + kSpin;
      while (std::chrono::steady_clock::now() < deadline) {
        if (soon(opened)) return job;
      }
      // Any call ends the sleep, even if its job is over by then: more are about to follow.
      std::unique_lock lock(mutex_);
      ++sleeping_;
      if (!opened()) wake_.wait(lock);
      --sleeping_;
    }
  }

  void work(int first) {
    try {
      for (int i = 0; i < num_runs_; ++i) {
        Run& run = runs_[(first + i) % num_runs_];
        for (Size task; run.next < run.stop && (task = run.next++) < run.stop;) run_(context_, task);
      }
    } catch (...) {
      const std::lock_guard lock(mutex_);
      failure_ = std::current_exception();
    }
  }

  const int size_;
  const std::unique_ptr<Run[]> runs_;
  std::mutex in_use_, mutex_;
  std::condition_variable wake_;
  std::exception_ptr failure_;
  Size num_jobs_ = 0;
  alignas(128) std::atomic<Size> open_job_{0};
  void (*run_)(const void*, Size) = nullptr;
  const void* context_ = nullptr;
  int num_runs_ = 0;
  alignas(128) std::atomic<int> joined_{0}, sleeping_{0};
};

std::atomic<int> thread_count{1};

Pool& pool() {
  static Pool* const only = new Pool(thread_count);  // never destroyed: its threads outlive main()
  return *only;
}

struct Memory {
  void* data = nullptr;
  Size bytes = 0;
  ~Memory() { std::free(data); }
};

}  // namespace

void set_num_threads(int count) { thread_count = most(count, 1); }
int num_threads() { return thread_count; }

void run_tasks(Size count, Size cycles, void (*run)(const void*, Size), const void* context) {
  const FlushedDenormals flushed;
  const int threads = least(least(thread_count, count), cycles / kLeastCycles);
  if (threads > 1 && pool().try_run(cycles > kWorthWaiting, count, threads, run, context)) return;
  for (Size task = 0; task < count; ++task) run(context, task);
}

Array in_huge_pages(const Array& result) {
#ifdef MADV_HUGEPAGE
  constexpr Size kHugePage = 2 << 20;
  Size bytes = sizeof(float);
  for (int axis = 0; axis < result.rank; ++axis) bytes *= result.shape[axis];
  const Size address = reinterpret_cast<Size>(result.data);
  const Size start = round_up(address, kHugePage), stop = (address + bytes) / kHugePage * kHugePage;
  if (bytes >= 2 * kHugePage) madvise(reinterpret_cast<void*>(start), stop - start, MADV_HUGEPAGE);
#endif
  return result;
}

void* scratch(Owner owner, Size bytes) {
  constexpr Size kWorthKeeping = 64 << 20;
  thread_local Memory memories[2];
  Memory& memory = memories[int(owner)];
#ifdef __SANITIZE_ADDRESS__
  memory.bytes = 0;  // room left from a larger job would hide an overrun
#endif
  if (bytes > memory.bytes || (memory.bytes > kWorthKeeping && bytes < memory.bytes / 8)) {
    std::free(memory.data);
    memory.data = std::aligned_alloc(64, round_up(bytes, 64));
    memory.bytes = memory.data ? bytes : 0;
    if (!memory.data) throw std::bad_alloc();
  }
  return memory.data;
}

}  // namespace tpullm
