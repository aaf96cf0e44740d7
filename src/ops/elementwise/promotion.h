// The element type of a result: NumPy's, except that small integers are widened.
#pragma once

#include <string_view>

#include "oarlock/any_array.h"
#include "ops/elementwise/operations.h"

namespace oarlock::elementwise {

/// Throws if an operand is a number that does not fit in that type.
DType result_dtype(std::string_view who, Operation operation, const AnyArray& a, const AnyArray& b);

/// What gradients are computed in.
DType backward_dtype(DType result, const AnyArray& grad);

/// An operand's own type if it is an array of floats, and real if the operand is.
DType gradient_dtype(DType backward, const AnyArray& operand);

}  // namespace oarlock::elementwise
