#pragma once

#include <vector>

#include "oarlock/operator.h"

namespace oarlock::attention {

/// The plain kernels that define attention, for every element type.
std::vector<Kernel> reference_kernels();

}  // namespace oarlock::attention
