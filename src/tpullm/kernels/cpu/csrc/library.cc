#include "library.h"

#include <exception>
#include <string>
#include <vector>

#include "jobs.h"
#include "pool.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace tpullm {

namespace {

struct Choice {
  const char* name;
  void (*improve)(Level&);
};

std::vector<Choice> choices() {
  std::vector<Choice> supported;
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return supported;
  supported.push_back({"avx2", &avx2});
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl")) {
    return supported;
  }
  supported.push_back({"avx512", &avx512});
  if (!__builtin_cpu_supports("avx512vnni")) return supported;
  supported.push_back({"avx512_vnni", &avx512_vnni});
  if (__builtin_cpu_supports("avx512bf16")) supported.push_back({"avx512_bf16", &avx512_bf16});
#else
  supported.push_back({"neon", &neon});
#if defined(__linux__)
  constexpr unsigned long kI8mm = 1 << 13, kBf16 = 1 << 14;  // older headers do not name them
  if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return supported;
  supported.push_back({"neon_dotprod", &neon_dotprod});
  if (!(getauxval(AT_HWCAP2) & kI8mm)) return supported;
  supported.push_back({"neon_i8mm", &neon_i8mm});
  if (getauxval(AT_HWCAP2) & kBf16) supported.push_back({"neon_bf16", &neon_bf16});
#elif defined(__APPLE__)
  supported.push_back({"neon_dotprod", &neon_dotprod});
#endif
#endif
  return supported;
}

Level chosen;

constexpr struct {
  std::string_view name;
  void (*run)(const Call&, const Level&);
} kKernels[] = {{"matmul", matmul},
                {"attention", attention},
                {"split_heads", split_heads},
                {"norm", norm},
                {"add", add},
                {"low_rank", low_rank},
                {"best", best},
                {"sample", sample},
                {"truncate", truncate},
                {"score", score},
                {"reserve", reserve},
                {"delta_net", delta_net},
                {"kda", kda},
                {"mamba", mamba},
                {"short_conv", short_conv},
                {"pack", pack},
                {"unpack", unpack},
                {"lookup", lookup},
                {"copy", copy},
                {"product", product},
                {"outer_product", outer_product},
                {"transposed_matmul", transposed_matmul},
                {"dense_attention", dense_attention},
                {"softmax", softmax},
                {"gate", gate},
                {"zeros", zeros},
                {"pack_floats", pack_floats},
                {"join_heads", join_heads}};

}  // namespace

void run(std::string_view name, const Call& call) {
  if (!chosen.matmul) refuse("the library has not been started");
  for (const auto& kernel : kKernels) {
    if (kernel.name == name) return kernel.run(call, chosen);
  }
  refuse("there is no such kernel");
}

}  // namespace tpullm

const char* tpullm_level(int index) {
  const auto choices = tpullm::choices();
  return index >= 0 && index < int(choices.size()) ? choices[index].name : nullptr;
}

const char* tpullm_run(const char* kernel, const char* names, const tpullm::Array* arrays, int num_arrays) {
  thread_local std::string reason;
  try {
    tpullm::run(kernel, tpullm::Call(names, arrays, num_arrays, "", nullptr, 0));
    return nullptr;
  } catch (const std::exception& error) {
    return (reason = error.what()).c_str();
  }
}

int tpullm_start(const char* level, int num_threads) {
  tpullm::Level best{};
  for (const auto& choice : tpullm::choices()) {
    choice.improve(best);
    if (std::string_view(choice.name) != level) continue;
    tpullm::chosen = best;
    tpullm::set_num_threads(num_threads);
    return 1;
  }
  return 0;
}
