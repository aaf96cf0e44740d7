// Python's arrays as views, and results as Python's arrays, without copies.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string_view>

#include "oarlock/any_array.h"
#include "python/numpy.h"

namespace oarlock::python {

namespace nb = nanobind;

/// Nothing, unless it is NumPy's array, ours or DLPack's capsule, and holds aligned numbers in the
/// machine's byte order. The view is valid while `value` lives.
std::optional<Elements> read_elements(std::string_view who, std::string_view name,
                                      nb::handle value);

/// One of those, one of Python's own numbers that fits in 64 bits, or a sparse array's Parts.
std::optional<AnyArray> read_array(std::string_view who, std::string_view name, nb::handle value);

/// For an argument that has been converted.
AnyArray require_array(std::string_view who, std::string_view name, nb::handle value);

/// What a result on the CPU becomes. On any other device, it is our own Array.
enum class Form { kNumpy, kCapsule, kArray };

/// A sparse one becomes (storage, offsets, indices, values, shape).
nb::object to_python(const AnyArray& array, Form form = Form::kNumpy);

nb::tuple to_tuple(const Dims& shape);

}  // namespace oarlock::python

/// Lets a bound function take a view, which is read before the GIL is let go.
template <>
struct nanobind::detail::type_caster<oarlock::TensorView> {
  static constexpr auto Name = const_name("numpy.ndarray");
  template <class>
  using Cast = const oarlock::TensorView&;

  bool from_python(handle value, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    return (view = oarlock::python::view_of_numpy(value)).has_value();
  }
  template <class>
  static constexpr bool can_cast() {
    return true;
  }
  operator const oarlock::TensorView&() const { return *view; }

  std::optional<oarlock::Elements> view;
};
