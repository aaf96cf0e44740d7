// Inverting a batch of matrices, with partial pivoting.
//
//   const Tensor y = inverse(TensorView(poses, {1000, 4, 4}));
//
// a is [..., n, n], in float32, float64, complex64 or complex128. Integers become float64.
#pragma once

#include "oarlock/export.h"
#include "oarlock/tensor.h"

namespace oarlock {

template <class T>
struct InverseResults {
  T inverse;  ///< [..., n, n], all NaN where the matrix is singular or not finite
  T info;     ///< [...], int32: the step, from 1, whose pivot was exactly zero, or else 0
  T rcond;    ///< [...], real: 1 / (|a| |inverse|) in the 1-norm, and 0 where singular
};

/// Throws SingularMatrixError, which names the first singular matrix.
OARLOCK_API Tensor inverse(const TensorView& a);

/// The same, into the caller's memory. If it throws, some of y may have been written.
OARLOCK_API void inverse_into(const MutableTensorView& y, const TensorView& a);

/// Gives a verdict on each matrix, and never throws for a singular one.
OARLOCK_API InverseResults<Tensor> inverse_ex(const TensorView& a);

/// The same, into the caller's memory.
OARLOCK_API void inverse_ex_into(const InverseResults<MutableTensorView>& results,
                                 const TensorView& a);

/// The gradient for a, given `grad` for its inverse y: -y^H grad y^H.
OARLOCK_API Tensor inverse_backward(const TensorView& grad, const TensorView& y);

/// The same, into the caller's memory.
OARLOCK_API void inverse_backward_into(const MutableTensorView& da, const TensorView& grad,
                                       const TensorView& y);

}  // namespace oarlock
