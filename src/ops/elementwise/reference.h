#pragma once

#include <vector>

#include "oarlock/operator.h"

namespace oarlock::elementwise {

std::vector<Kernel> reference_kernels();

}  // namespace oarlock::elementwise
