// The library's doors: Python's, through ctypes, and that of whoever makes calls.
#pragma once

#include "call.h"

#define TPULLM_EXPORT extern "C" __attribute__((visibility("default")))

// The name of an instruction set that this CPU has, from the plainest on, and null after the last.
TPULLM_EXPORT const char* tpullm_level(int index);

// Before the first call. Returns 0 if this CPU has no such level.
TPULLM_EXPORT int tpullm_start(const char* level, int num_threads);

// Runs a kernel at once, on the host's own memory. Returns why it could not, or null.
TPULLM_EXPORT const char* tpullm_run(const char* kernel, const char* names, const tpullm::Array* arrays,
                                     int num_arrays);

namespace tpullm {

// Throws a std::exception if it cannot.
void run(std::string_view kernel, const Call& call);

}  // namespace tpullm
