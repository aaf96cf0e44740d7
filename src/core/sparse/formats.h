// From one sparse storage or shape to another. Indices must have been checked.
#pragma once

#include "core/sparse/checks.h"
#include "oarlock/any_array.h"

namespace oarlock::sparse {

/// The same memory, as the transpose of a matrix. CSR and CSC become each other.
AnyArray transposed(const AnyArray& array);

/// With leading dimensions of 1 up to `rank`.
Dims padded(const Dims& shape, int rank);

/// A row-sparse vector as a CSR vector, on the same memory. Any other array stays as it is.
AnyArray vector_as_csr(const AnyArray& array);

/// The same memory, with leading dimensions of 1 up to `rank`. Not for row-sparse arrays.
AnyArray with_rank(const AnyArray& array, int rank);

/// The same pattern, with other values.
inline AnyArray with_values(const AnyArray& array, const Elements& values) {
  if (!array.is_sparse()) return values;
  return {array.storage(), array.offsets(), array.indices(), values, array.shape()};
}

/// A CSC or row-sparse array, of one or two dimensions, as CSR. What was in order stays so.
AnyArray as_csr(const AnyArray& array);

/// A CSR array that owns its parts, with each row's entries in the order given. It checks them.
AnyArray csr_from_coordinates(const Subject& subject, const TensorView& rows,
                              const TensorView& columns, const TensorView& values,
                              const Dims& shape);

/// A CSR or row-sparse array that is in order, repeated to fill `shape`, which is of its rank.
AnyArray broadcast(const AnyArray& array, const Dims& shape);

/// Whether two arrays of one storage and shape store the same indices.
bool same_pattern(const AnyArray& a, const AnyArray& b);

}  // namespace oarlock::sparse
