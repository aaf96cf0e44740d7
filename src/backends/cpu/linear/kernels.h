// The micro-kernels of the instruction set that is being compiled.
#pragma once

#include "backends/cpu/linear/micro_kernels.h"
#include "backends/cpu/target.h"

namespace oarlock::cpu::OARLOCK_TARGET {

const MicroKernels& micro_kernels();

// Each fills in the kernels that its source has.
void set_operand_kernels(MicroKernels& kernels);
void set_result_kernels(MicroKernels& kernels);

}  // namespace oarlock::cpu::OARLOCK_TARGET
