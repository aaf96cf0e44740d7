// The public interface of sparse arrays.
#include "oarlock/sparse.h"

#include "base/message.h"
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
  const auto move = [device](const Elements& part) { return to_device(part, device); };
  const bool is_checkable = array.is_sparse() && array.values().device().is_cpu();
  const AnyArray plain = is_checkable ? sparse::checked({"to_device", "x"}, array) : array;
  return sparse::with_parts(plain, move, move(plain.values()));
}

}  // namespace oarlock
