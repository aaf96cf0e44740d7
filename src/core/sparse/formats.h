// From one storage, shape or order to another. A function with a subject checks what it is given,
// and for the others, indices must have been checked.
#pragma once

#include "core/sparse/checks.h"
#include "oarlock/any_array.h"

namespace oarlock::sparse {

/// The same memory, as the transpose of a matrix. CSR and CSC become each other.
AnyArray transposed(const AnyArray& array);

/// A row-sparse vector as a CSR vector, on the same memory. Any other array stays as it is.
AnyArray vector_as_csr(const AnyArray& array);

/// The same memory, with leading dimensions of 1 up to `rank`. Not for row-sparse arrays.
AnyArray with_rank(const AnyArray& array, int rank);

/// The same pattern, with other values.
inline AnyArray with_values(const AnyArray& array, const Elements& values) {
  if (!array.is_sparse()) return values;
  return {array.storage(), array.offsets(), array.indices(), values, array.shape()};
}

/// The same array, made of what `change` gives for its offsets and its indices, and of `values`.
template <class Change>
AnyArray with_parts(const AnyArray& array, const Change& change, const Elements& values) {
  if (!array.is_sparse()) return values;
  const Elements indices = change(array.indices());
  const bool has_offsets = array.storage() != Storage::kRowSparse;
  return {array.storage(), has_offsets ? Elements(change(array.offsets())) : indices, indices,
          values, array.shape()};
}

/// Room for a CSR array, of which only the first offset is written.
AnyArray new_csr(const Dims& shape, int64_t entries, DType index_model, DType dtype);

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

/// A sorted copy, with repeated entries added up in `dtype`, in the order in which they were
/// stored.
AnyArray sorted(const AnyArray& array, DType dtype);

/// Checks the indices of an array whose offsets are checked, and sorts it if need be.
inline AnyArray in_order(const Subject& subject, const AnyArray& array, DType dtype) {
  return check_indices(subject, array) ? array : sorted(array, dtype);
}

/// Of a sparse array that is in order.
Tensor dense_from(const AnyArray& array);

Tensor to_dense(const Subject& subject, const AnyArray& array);

/// As the constructors of Csr and RowSparse describe.
AnyArray to_csr(const Subject& subject, const AnyArray& array);
AnyArray to_row_sparse(const Subject& subject, const AnyArray& array);

}  // namespace oarlock::sparse
