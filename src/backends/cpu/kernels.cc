// The list of tuned kernels. Like them, it is compiled once for each instruction set.
#include "backends/cpu/linear/kernels.h"

#include <vector>

#include "backends/cpu/linear/driver.h"

#if !defined(OARLOCK_EXTENDS)
#include "backends/cpu/attention/kernels.h"
#include "backends/cpu/elementwise/driver.h"
#include "backends/cpu/elementwise/kernels.h"
#include "backends/cpu/inverse/driver.h"
#include "backends/cpu/inverse/kernels.h"
#include "ops/attention/definition.h"
#endif

namespace oarlock::cpu::OARLOCK_TARGET {
namespace {

/// Runs a driver, which all instruction sets share, on this one's table of micro-kernels.
template <auto kDriver, auto kTable>
void drive(const KernelCall& call) {
  kDriver(call, kTable());
}

#if !defined(OARLOCK_EXTENDS)
template <elementwise::Operation kOperation>
struct ElementwiseDrivers {
  static void forward(const KernelCall& call) {
    elementwise::run_forward(kOperation, call, elementwise_kernels());
  }
  static void backward(const KernelCall& call) {
    elementwise::run_backward(kOperation, call, elementwise_kernels());
  }
};
#endif

}  // namespace

std::vector<Kernel> kernels() {
  std::vector<Kernel> list;
#if !defined(OARLOCK_EXTENDS)
  list = {{attention::kForward, kFloat32, attention_forward<float>},
          {attention::kForward, kFloat64, attention_forward<double>},
          {attention::kForward, kFloat16, attention_forward<Float16>},
          {attention::kForward, kBFloat16, attention_forward<BFloat16>},
          {attention::kBackward, kFloat32, attention_backward<float>},
          {attention::kBackward, kFloat64, attention_backward<double>},
          {attention::kBackward, kFloat16, attention_backward<Float16>},
          {attention::kBackward, kBFloat16, attention_backward<BFloat16>}};
  inversion::for_each_type([&]<class T>(T) {
    constexpr auto kTable = inverse_kernels<RealOf<T>, kPartsOf<T>>;
    list.push_back({inversion::kForward, dtype_of<T>(), drive<inverse_forward<T>, kTable>});
    list.push_back({inversion::kWithVerdicts, dtype_of<T>(), drive<inverse_forward<T>, kTable>});
    list.push_back({inversion::kBackward, dtype_of<T>(), drive<inverse_backward<T>, kTable>});
  });
  oarlock::elementwise::list_kernels<ElementwiseDrivers>(list);
#endif
  for (const DType dtype : {kFloat32, kFloat16, kBFloat16}) {
    list.push_back({layer::kForward, dtype, drive<linear_forward<float>, micro_kernels>});
    list.push_back({layer::kBackward, dtype, drive<linear_backward<float>, micro_kernels>});
  }
  list.push_back({layer::kForward, kFloat64, drive<linear_forward<double>, micro_kernels>});
  list.push_back({layer::kBackward, kFloat64, drive<linear_backward<double>, micro_kernels>});
  return list;
}

}  // namespace oarlock::cpu::OARLOCK_TARGET
