#include "python/arrays.h"

#include <nanobind/stl/complex.h>

#include <array>

#include "base/message.h"
#include "core/drivers.h"
#include "oarlock/device.h"
#include "python/dlpack.h"

namespace oarlock::python {
namespace {

std::optional<AnyArray> read_number(nb::handle value) {
  if (nb::isinstance<nb::bool_>(value)) return nb::cast<bool>(value);
  if (PyFloat_CheckExact(value.ptr())) return nb::cast<double>(value);
  if (PyComplex_CheckExact(value.ptr())) return nb::cast<std::complex<double>>(value);
  if (!PyLong_CheckExact(value.ptr())) return std::nullopt;
  if (int64_t whole = 0; nb::try_cast(value, whole)) return whole;
  if (uint64_t whole = 0; nb::try_cast(value, whole)) return whole;
  return std::nullopt;
}

nb::object elements_to_python(const Elements& elements, Form form) {
  if (form == Form::kArray || !elements.device().is_cpu()) return nb::cast(as_tensor(elements));
  // What is still the caller's memory is copied, so that every result owns its arrays.
  if (elements.owner() == nullptr) return elements_to_python(to_device(elements, {}), form);
  return form == Form::kNumpy ? to_numpy(elements, *elements.owner()) : to_capsule(elements);
}

}  // namespace

std::optional<Elements> read_elements(std::string_view who, std::string_view name,
                                      nb::handle value) {
  if (is_numpy(value)) return view_of_numpy(value);
  if (PyCapsule_CheckExact(value.ptr())) return view_of_capsule(who, name, value);
  if (nb::isinstance<Tensor>(value)) return nb::cast<const Tensor&>(value);
  return std::nullopt;
}

std::optional<AnyArray> read_array(std::string_view who, std::string_view name, nb::handle value) {
  if (!PyTuple_Check(value.ptr()) || !nb::hasattr(value, "storage")) {
    std::optional<Elements> dense = read_elements(who, name, value);
    return dense ? AnyArray(*std::move(dense)) : read_number(value);
  }
  const auto parts = nb::borrow<nb::tuple>(value);
  const std::array arrays{read_elements(who, name, parts[1]), read_elements(who, name, parts[2]),
                          read_elements(who, name, parts[3])};
  if (!arrays[0] || !arrays[1] || !arrays[2]) return std::nullopt;
  Dims shape;
  for (const nb::handle size : parts[4]) {
    shape.push_back(nb::cast<int64_t>(size));
  }
  return std::optional<AnyArray>(std::in_place, static_cast<Storage>(nb::cast<int>(parts[0])),
                                 *arrays[0], *arrays[1], *arrays[2], shape);
}

AnyArray require_array(std::string_view who, std::string_view name, nb::handle value) {
  std::optional<AnyArray> array = read_array(who, name, value);
  if (!array) fail<TypeError>(who, name, " cannot be read as an array of aligned numbers");
  return *std::move(array);
}

nb::object to_python(const AnyArray& array, Form form) {
  if (!array.is_sparse()) return elements_to_python(array.values(), form);
  const bool has_offsets = array.storage() != Storage::kRowSparse;
  return nb::make_tuple(static_cast<int>(array.storage()),
                        elements_to_python(has_offsets ? array.offsets() : array.indices(), form),
                        elements_to_python(array.indices(), form),
                        elements_to_python(array.values(), form), to_tuple(array.shape()));
}

nb::tuple to_tuple(const Dims& shape) {
  nb::list sizes;
  for (const int64_t size : shape) {
    sizes.append(size);
  }
  return nb::tuple(sizes);
}

}  // namespace oarlock::python
