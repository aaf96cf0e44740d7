// NumPy's arrays to and from views, by its C interface, which takes a fraction of the time of the
// buffer protocol or DLPack.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <vector>

#include "oarlock/any_array.h"

namespace oarlock::python {

/// Before any of the rest.
void import_numpy();

/// Whether it is an ndarray, and of no subclass.
bool is_plain_numpy(nanobind::handle value);

/// It keeps the arrays alive, and must be destroyed with the GIL held.
class HeldArrays {
 public:
  /// Nothing, unless `array` is our own, or is NumPy's and holds aligned numbers in the machine's
  /// byte order.
  std::optional<Elements> view(nanobind::handle array);

 private:
  nanobind::object first_;
  std::vector<nanobind::object> others_;
};

/// Elements that start where `tensor` does.
nanobind::object to_numpy(const TensorView& elements, const Tensor& tensor);
nanobind::object to_numpy(const Tensor& tensor);

/// A read-only array that keeps `owner` alive.
nanobind::object borrow(const TensorView& view, nanobind::handle owner);

}  // namespace oarlock::python
