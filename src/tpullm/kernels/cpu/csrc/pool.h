// The threads that all kernels share, and their scratch memory.
#pragma once

#include "call.h"

namespace tpullm {

// Counts the caller. The others start with the first job that is worth sharing.
void set_num_threads(int count);
int num_threads();

void run_tasks(Size count, Size cycles, void (*run)(const void* context, Size task), const void* context);

// Runs `task(i)` for each i below `count`. `cycles` is a rough cost of them all, since sharing has one too.
template <class Task>
void parallel(Size count, Size cycles, const Task& task) {
  const auto run = [](const void* context, Size i) { (*static_cast<const Task*>(context))(i); };
  run_tasks(count, cycles, run, &task);
}

// A job's memory is the caller's, and is read by its tasks. A task's own is that of the thread that runs it.
enum class Owner { kJob, kTask };

// Aligned and uninitialized. It lasts until this thread next asks for the same owner's.
void* scratch(Owner owner, Size bytes);

// Returns a float32 result, for which it has asked for huge pages if it is large. XLA maps such memory anew
// for each call, and faulting it in as small pages can take longer than the arithmetic.
Array in_huge_pages(const Array& result);

// Cuts one piece of scratch memory into arrays of 4-byte items.
template <int kCount>
class Scratch {
 public:
  Scratch(Owner owner, const Size (&sizes)[kCount]) {
    Size total = 0;
    for (int i = 0; i < kCount; total += round_up(sizes[i++], 16)) starts_[i] = total;
    memory_ = static_cast<char*>(scratch(owner, 4 * total));
  }
  template <class T>
  T* next() {
    return reinterpret_cast<T*>(memory_ + 4 * starts_[taken_++]);
  }

 private:
  char* memory_;
  Size starts_[kCount];
  int taken_ = 0;
};

}  // namespace tpullm
