// Solving a batch of linear systems, by LU with partial pivoting.
//
// a is [..., n, n], in the inverse's types. b is [..., n, k] or [n]. Their batches broadcast.
#pragma once

#include "oarlock/export.h"
#include "oarlock/tensor.h"

namespace oarlock {

struct SolveResults {
  Tensor x;     ///< [..., n, k] or [..., n], all NaN where the matrix is singular or not finite
  Tensor info;  ///< [...], int32: as inverse_ex's
};

/// Both have the whole batch, so sum one where its input was broadcast.
struct SolveGradients {
  Tensor da;
  Tensor db;
};

/// Throws SingularMatrixError, which names the first singular matrix.
OARLOCK_API Tensor solve(const TensorView& a, const TensorView& b);

/// Gives a verdict on each matrix, and never throws for a singular one.
OARLOCK_API SolveResults solve_ex(const TensorView& a, const TensorView& b);

/// Given `grad` for the solution x. Both are [..., n, k].
OARLOCK_API SolveGradients solve_backward(const TensorView& grad, const TensorView& a,
                                          const TensorView& x);

}  // namespace oarlock
