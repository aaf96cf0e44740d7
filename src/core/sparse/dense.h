// Between sparse and dense storage. A function with a subject checks what it is given.
#pragma once

#include "core/sparse/checks.h"
#include "oarlock/any_array.h"

namespace oarlock::sparse {

/// Of a sparse array that is in order.
Tensor dense_from(const AnyArray& array);

Tensor to_dense(const Subject& subject, const AnyArray& array);

/// As the constructors of Csr and RowSparse describe.
AnyArray to_csr(const Subject& subject, const AnyArray& array);
AnyArray to_row_sparse(const Subject& subject, const AnyArray& array);

}  // namespace oarlock::sparse
