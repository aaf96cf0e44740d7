// NumPy's arrays to and from views, by its C interface, which takes a fraction of the time of the
// buffer protocol or DLPack.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "oarlock/any_array.h"

namespace oarlock::python {

/// Before any of the rest.
void import_numpy();

bool is_numpy(nanobind::handle value);

/// Whether it is of no subclass, too.
bool is_plain_numpy(nanobind::handle value);

/// Nothing, unless it is an ndarray of aligned numbers in the machine's byte order.
std::optional<Elements> view_of_numpy(nanobind::handle value);

/// Elements that start where `tensor` does.
nanobind::object to_numpy(const TensorView& elements, const Tensor& tensor);
nanobind::object to_numpy(const Tensor& tensor);

/// A read-only array that keeps `owner` alive.
nanobind::object borrow(const TensorView& view, nanobind::handle owner);

}  // namespace oarlock::python
