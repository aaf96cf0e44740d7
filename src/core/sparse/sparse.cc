// The public classes.
#include "oarlock/sparse.h"

#include "base/message.h"
#include "core/sparse/checks.h"
#include "core/sparse/dense.h"
#include "core/sparse/formats.h"

namespace oarlock {

Tensor AnyArray::to_dense() const {
  return sparse::to_dense({"to_dense"}, *this);
}

Csr::Csr(const Elements& offsets, const Elements& columns, const Elements& values,
         const Dims& shape)
    : AnyArray(Storage::kCsr, offsets, columns, values, shape) {
  sparse::checked({"Csr"}, *this);
}

Csr::Csr(const AnyArray& array) : AnyArray(sparse::to_csr({"Csr", "array"}, array)) {}

Csr Csr::from_coordinates(const TensorView& rows, const TensorView& columns,
                          const TensorView& values, const Dims& shape) {
  const sparse::Subject subject{"Csr::from_coordinates"};
  return Csr(allocating_for(subject.who, [&] {
    return sparse::csr_from_coordinates(subject, rows, columns, values, shape);
  }));
}

Csc::Csc(const Elements& offsets, const Elements& rows, const Elements& values, const Dims& shape)
    : AnyArray(Storage::kCsc, offsets, rows, values, shape) {
  sparse::checked({"Csc"}, *this);
}

RowSparse::RowSparse(const Elements& rows, const Elements& values, const Dims& shape)
    : AnyArray(Storage::kRowSparse, rows, rows, values, shape) {
  sparse::checked({"RowSparse"}, *this);
}

RowSparse::RowSparse(const AnyArray& array)
    : AnyArray(sparse::to_row_sparse({"RowSparse", "array"}, array)) {}

}  // namespace oarlock
