// The public interface of sparse arrays.
#include "oarlock/sparse.h"

#include "base/message.h"
#include "core/sparse/checks.h"
#include "core/sparse/dense.h"
#include "core/sparse/formats.h"
#include "oarlock/device.h"

namespace oarlock {

const Elements& AnyArray::none() {
  static const Elements kNone(TensorView(static_cast<const int32_t*>(nullptr), {0}));
  return kNone;
}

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

AnyArray parts_to_device(const AnyArray& array, Device device) {
  if (array.is_number()) return array;
  if (!array.is_sparse()) return to_device(array.values(), device);
  const AnyArray plain =
      array.values().device().is_cpu() ? sparse::checked({"to_device", "x"}, array) : array;
  const Tensor indices = to_device(plain.indices(), device);
  const bool has_offsets = array.storage() != Storage::kRowSparse;
  return {array.storage(), has_offsets ? to_device(plain.offsets(), device) : indices, indices,
          to_device(plain.values(), device), array.shape()};
}

}  // namespace oarlock
