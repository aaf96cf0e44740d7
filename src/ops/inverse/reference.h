#pragma once

#include <vector>

#include "oarlock/operator.h"

namespace oarlock::inversion {

std::vector<Kernel> reference_kernels();

}  // namespace oarlock::inversion
