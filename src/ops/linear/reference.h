#pragma once

#include <vector>

#include "oarlock/operator.h"

namespace oarlock::layer {

std::vector<Kernel> reference_kernels();

}  // namespace oarlock::layer
