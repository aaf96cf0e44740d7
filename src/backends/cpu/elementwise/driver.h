// The tuned kernels, on any instruction set's micro-kernels.
#pragma once

#include "backends/cpu/elementwise/micro_kernels.h"

namespace oarlock::cpu::elementwise {

void run_forward(Operation operation, const KernelCall& call, const ElementwiseKernels& kernels);
void run_backward(Operation operation, const KernelCall& call, const ElementwiseKernels& kernels);

}  // namespace oarlock::cpu::elementwise
