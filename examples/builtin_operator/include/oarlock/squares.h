// The sum of each matrix's squared entries, which is the square of its Frobenius norm.
#pragma once

#include "oarlock/export.h"
#include "oarlock/tensor.h"

namespace oarlock {

/// x is [..., M, N], in float32 or float64, and the result is [...].
OARLOCK_API Tensor sum_of_squares(const TensorView& x);

}  // namespace oarlock
