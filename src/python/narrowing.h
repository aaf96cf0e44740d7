// Unless it is told otherwise, JAX holds 64-bit numbers in 32 bits.
#pragma once

#include <string_view>

#include "oarlock/tensor.h"

namespace oarlock::python {

/// A copy of 64-bit numbers in `dtype`, the 32-bit type of their kind. Floats are rounded, but an
/// integer that would wrap is refused, and so is a float that would become infinite.
Tensor narrowed(std::string_view who, std::string_view name, const TensorView& wide, DType dtype);

}  // namespace oarlock::python
