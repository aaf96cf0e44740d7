// Checks on outputs that the caller supplies.
#pragma once

#include <span>

#include "oarlock/operator.h"

namespace oarlock {

/// Throws unless `outputs` are of the given types, on the inputs' device, and safe to write.
void check_given_outputs(const Operator& op, const Arguments& arguments,
                         std::span<const TensorType> types,
                         std::span<const MutableTensorView> outputs);

}  // namespace oarlock
