// The determinants of a batch of matrices. a is [..., n, n], in the inverse's types.
#pragma once

#include "oarlock/export.h"
#include "oarlock/tensor.h"

namespace oarlock {

struct SlogdetResults {
  Tensor sign;       ///< [...], of magnitude 1, or 0 where the matrix is singular
  Tensor logabsdet;  ///< [...], real: the natural logarithm of the magnitude
};

/// Exactly 0 for a singular matrix, and NaN for one that is not finite.
OARLOCK_API Tensor det(const TensorView& a);

/// grad times the conjugates of the cofactors, also where the matrix is singular.
OARLOCK_API Tensor det_backward(const TensorView& grad, const TensorView& a);

/// It does not overflow or underflow where det does.
OARLOCK_API SlogdetResults slogdet(const TensorView& a);

/// grad_logabsdet times a^-H.
OARLOCK_API Tensor slogdet_backward(const TensorView& grad_logabsdet, const TensorView& a);

}  // namespace oarlock
