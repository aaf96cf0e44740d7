// The Cholesky factors of a batch of positive definite matrices.
//
// a is [..., n, n], in the inverse's types. Only its lower triangle is used.
#pragma once

#include "oarlock/export.h"
#include "oarlock/tensor.h"

namespace oarlock {

struct CholeskyResults {
  Tensor factor;  ///< [..., n, n], all NaN where the matrix is not positive definite or not finite
  Tensor info;    ///< [...], int32: the step, from 1, whose pivot was not positive, or else 0
};

/// The lower triangular L of a = L L^H. Throws SingularMatrixError, which names the first matrix
/// that is not positive definite.
OARLOCK_API Tensor cholesky(const TensorView& a);

/// Gives a verdict on each matrix in the place of that error.
OARLOCK_API CholeskyResults cholesky_ex(const TensorView& a);

/// The Hermitian gradient for a, given `grad` for its factor.
OARLOCK_API Tensor cholesky_backward(const TensorView& grad, const TensorView& factor);

}  // namespace oarlock
