#pragma once

#include <vector>

#include "backends/cpu/linear/micro_kernels.h"
#include "oarlock/operator.h"

namespace oarlock::cpu {

/// A back end for each instruction set that this machine may use, best first.
std::vector<Backend> tuned_backends();

/// The first one's pieces of the linear layer.
const MicroKernels& best_micro_kernels();

}  // namespace oarlock::cpu
