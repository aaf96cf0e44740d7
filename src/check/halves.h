// Holding a kernel for 16-bit floats to what the reference gives in float32, before any narrowing.
#pragma once

#include <vector>

#include "oarlock/operator.h"

namespace oarlock::check {

/// The same numbers, with every 16-bit float a float32 in `memory`.
Arguments widened(Arguments arguments, std::vector<Tensor>& memory);

/// The nearest value that a 16-bit type holds.
double narrowed(double value, DType dtype);

/// Half the distance between such values around this one.
double half_ulp(double value, DType dtype);

}  // namespace oarlock::check
