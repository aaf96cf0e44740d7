// Arithmetic on numbers, dense tensors and sparse arrays, in any mix, with NumPy's broadcasting.
//
//   const Csr scaled(multiply(counts, TensorView(factors, {rows, 1})));
//   const Tensor shifted = add(counts, 1).to_dense();
//
//   operands         add, subtract    multiply        divide
//   sparse, sparse   their union      intersection    dense
//   sparse, dense    dense            same pattern    same pattern
//   dense, sparse    dense            same pattern    dense
//
// A sparse result is sorted, free of repeats, and owns its memory. docs/sparse.md has the rest.
#pragma once

#include "oarlock/any_array.h"
#include "oarlock/export.h"
#include "oarlock/sparse.h"

namespace oarlock {

OARLOCK_API AnyArray add(const AnyArray& a, const AnyArray& b);
OARLOCK_API AnyArray subtract(const AnyArray& a, const AnyArray& b);
OARLOCK_API AnyArray multiply(const AnyArray& a, const AnyArray& b);
OARLOCK_API AnyArray divide(const AnyArray& a, const AnyArray& b);

/// The same, into the values of `out`, which may be a or b. It must have the result's storage,
/// shape, type and pattern.
OARLOCK_API void add_into(const AnyArray& out, const AnyArray& a, const AnyArray& b);
OARLOCK_API void subtract_into(const AnyArray& out, const AnyArray& a, const AnyArray& b);
OARLOCK_API void multiply_into(const AnyArray& out, const AnyArray& a, const AnyArray& b);
OARLOCK_API void divide_into(const AnyArray& out, const AnyArray& a, const AnyArray& b);

/// Each has its operand's shape, storage and pattern.
struct ElementwiseGradients {
  AnyArray da;
  AnyArray db;
};

/// `grad` has the result's shape, in any storage.
OARLOCK_API ElementwiseGradients add_backward(const AnyArray& grad, const AnyArray& a,
                                              const AnyArray& b);
OARLOCK_API ElementwiseGradients subtract_backward(const AnyArray& grad, const AnyArray& a,
                                                   const AnyArray& b);
OARLOCK_API ElementwiseGradients multiply_backward(const AnyArray& grad, const AnyArray& a,
                                                   const AnyArray& b);
OARLOCK_API ElementwiseGradients divide_backward(const AnyArray& grad, const AnyArray& a,
                                                 const AnyArray& b);

}  // namespace oarlock
