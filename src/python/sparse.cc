// Checking, converting and moving arrays of any storage.
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <vector>

#include "base/message.h"
#include "core/sparse/formats.h"
#include "oarlock/device.h"
#include "python/arrays.h"
#include "python/bindings.h"
#include "python/gil.h"

namespace oarlock::python {
namespace {

void check_sparse(std::string_view who, std::string_view name, nb::handle parts) {
  const AnyArray array = require_array(who, name, parts);
  without_gil([&] { return sparse::checked({who, name}, array); });
}

nb::object to_storage(std::string_view who, std::string_view name, nb::handle value, int storage) {
  const AnyArray array = require_array(who, name, value);
  return to_python(without_gil([&]() -> AnyArray {
    if (storage == static_cast<int>(Storage::kDense)) return sparse::to_dense({who, name}, array);
    if (storage == static_cast<int>(Storage::kCsr)) return sparse::to_csr({who, name}, array);
    return sparse::to_row_sparse({who, name}, array);
  }));
}

nb::object from_coordinates(std::string_view who, std::string_view name, const TensorView& rows,
                            const TensorView& columns, const TensorView& values,
                            const std::vector<int64_t>& shape) {
  return to_python(without_gil([&] {
    return allocating_for(who, [&] {
      return sparse::csr_from_coordinates({who, name}, rows, columns, values, Dims(shape));
    });
  }));
}

nb::object copy_to_device(nb::handle value, std::string_view device) {
  const AnyArray array = require_array("to_device", "x", value);
  return to_python(without_gil([&] {
    return allocating_for("to_device", [&] { return parts_to_device(array, find_device(device)); });
  }));
}

}  // namespace

void bind_sparse(nb::module_& module) {
  module.def("to_device", copy_to_device);
  module.def("check_sparse", check_sparse);
  module.def("to_storage", to_storage);
  module.def("csr_from_coordinates", from_coordinates);
}

}  // namespace oarlock::python
