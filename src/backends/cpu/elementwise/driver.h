// The tuned kernels, on any instruction set's micro-kernels.
#pragma once

#include "backends/cpu/elementwise/micro_kernels.h"

namespace oarlock::cpu::elementwise {

void run_forward(Call& call, const ElementwiseKernels& kernels);
void run_backward(Call& call, const ElementwiseKernels& kernels);

}  // namespace oarlock::cpu::elementwise
