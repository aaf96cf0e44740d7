#pragma once

#include <vector>

#include "oarlock/operator.h"

namespace oarlock::cpu {

/// A back end for each instruction set that this machine may use, best first.
std::vector<Backend> tuned_backends();

}  // namespace oarlock::cpu
