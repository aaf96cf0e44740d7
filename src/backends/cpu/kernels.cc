// The list of tuned kernels. Like them, it is compiled once for each instruction set.
#include <vector>

#include "backends/cpu/attention/kernels.h"
#include "ops/attention/definition.h"

namespace oarlock::cpu::OARLOCK_TARGET {

std::vector<Kernel> kernels() {
  return {{attention::kForward, kFloat32, attention_forward<float>},
          {attention::kForward, kFloat64, attention_forward<double>},
          {attention::kBackward, kFloat32, attention_backward<float>},
          {attention::kBackward, kFloat64, attention_backward<double>}};
}

}  // namespace oarlock::cpu::OARLOCK_TARGET
