#include "backends/cpu/backends.h"

#include "base/cpu_features.h"

namespace oarlock::cpu {

// Each is kernels.cc, compiled for that instruction set.
// clang-format off
namespace baseline { std::vector<Kernel> kernels(); }
namespace avx2 { std::vector<Kernel> kernels(); }
namespace avx512 { std::vector<Kernel> kernels(); }
namespace neon { std::vector<Kernel> kernels(); }
// clang-format on

namespace {

std::vector<Kernel> kernels_for([[maybe_unused]] std::string_view instruction_set) {
#if defined(__x86_64__)
  if (instruction_set == "avx512") return avx512::kernels();
  if (instruction_set == "avx2") return avx2::kernels();
#elif defined(__aarch64__)
  if (instruction_set == "neon") return neon::kernels();
#endif
  return baseline::kernels();
}

}  // namespace

std::vector<Backend> tuned_backends() {
  std::vector<Backend> backends;
  for (const std::string_view name : usable_instruction_sets()) {
    backends.push_back({.name = std::string(name), .kernels = kernels_for(name)});
  }
  return backends;
}

}  // namespace oarlock::cpu
