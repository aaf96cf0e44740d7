// The list of tuned kernels. Like them, it is compiled once for each instruction set.
#include "backends/cpu/linear/kernels.h"

#include <vector>

#include "backends/cpu/attention/kernels.h"
#include "backends/cpu/linear/driver.h"
#include "ops/attention/definition.h"

namespace oarlock::cpu::OARLOCK_TARGET {
namespace {

template <void (*kRun)(const KernelCall&, const MicroKernels&)>
void on_micro_kernels(const KernelCall& call) {
  kRun(call, micro_kernels());
}

}  // namespace

std::vector<Kernel> kernels() {
  return {
#if !defined(OARLOCK_EXTENDS)
    {attention::kForward, kFloat32, attention_forward<float>},
        {attention::kForward, kFloat64, attention_forward<double>},
        {attention::kBackward, kFloat32, attention_backward<float>},
        {attention::kBackward, kFloat64, attention_backward<double>},
#endif
        {layer::kForward, kFloat32, on_micro_kernels<linear_forward<float>>},
        {layer::kForward, kFloat64, on_micro_kernels<linear_forward<double>>},
        {layer::kBackward, kFloat32, on_micro_kernels<linear_backward<float>>},
        {layer::kBackward, kFloat64, on_micro_kernels<linear_backward<double>>},
  };
}

}  // namespace oarlock::cpu::OARLOCK_TARGET
