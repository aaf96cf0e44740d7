// The micro-kernels of the instruction set that is being compiled.
#pragma once

#include "backends/cpu/elementwise/micro_kernels.h"
#include "backends/cpu/target.h"

namespace oarlock::cpu::OARLOCK_TARGET {

const elementwise::ElementwiseKernels& elementwise_kernels();

}  // namespace oarlock::cpu::OARLOCK_TARGET
