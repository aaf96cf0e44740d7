// Putting a sparse array's entries in order, on a copy. Its indices must have been checked.
#pragma once

#include "core/sparse/checks.h"
#include "oarlock/any_array.h"

namespace oarlock::sparse {

/// Sorted, with repeated entries added up in `dtype`, in the order in which they were stored.
AnyArray sorted(const AnyArray& array, DType dtype);

/// Checks the indices of an array whose offsets are checked, and sorts it if need be.
inline AnyArray in_order(const Subject& subject, const AnyArray& array, DType dtype) {
  return check_indices(subject, array) ? array : sorted(array, dtype);
}

}  // namespace oarlock::sparse
