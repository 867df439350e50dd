#include "library.h"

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
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) supported.push_back({"neon_dotprod", &neon_dotprod});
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
} kKernels[] = {{"matmul", matmul},   {"attention", attention}, {"split_heads", split_heads},
                {"norm", norm},       {"low_rank", low_rank},   {"best", best},
                {"sample", sample},   {"truncate", truncate},   {"score", score},
                {"reserve", reserve}, {"delta_net", delta_net}};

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
