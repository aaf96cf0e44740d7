// The inverse's micro-kernels for the instruction set that is being compiled.
#pragma once

#include "backends/cpu/inverse/micro_kernels.h"
#include "backends/cpu/target.h"

namespace oarlock::cpu::OARLOCK_TARGET {

template <class Real, int kParts>
const InverseKernels<Real>& inverse_kernels();

}  // namespace oarlock::cpu::OARLOCK_TARGET
