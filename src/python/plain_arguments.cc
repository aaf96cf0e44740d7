#include "python/plain_arguments.h"

#include <nanobind/stl/string.h>

#include <algorithm>
#include <optional>

namespace oarlock::python {

namespace nb = nanobind;

bool PlainArguments::read(const Operator& op, const nb::tuple& values, nb::handle array_type) {
  const size_t inputs = std::min(op.inputs.size(), values.size());
  arguments_.inputs.reserve(inputs);
  arguments_.attributes.reserve(values.size() - inputs);
  for (size_t place = 0; place < values.size(); ++place) {
    const nb::handle value = values[place];
    if (place >= inputs) {
      if (!read_attribute(value)) return false;
    } else if (value.is_none()) {
      arguments_.inputs.emplace_back();
    } else if (!(value.type().is(array_type) ? read_array(value) : read_own_object(value))) {
      return false;
    }
  }
  return true;
}

bool PlainArguments::read_array(nb::handle value) {
  const std::optional<Elements> view = buffers_.view(value);
  if (view) arguments_.inputs.emplace_back(std::in_place_type<TensorView>, *view);
  return view.has_value();
}

bool PlainArguments::read_own_object(nb::handle value) {
  const nb::object core = nb::getattr(value, "_core", nb::none());
  if (nb::isinstance<Pattern>(core)) {
    arguments_.inputs.emplace_back(nb::cast<const Pattern&>(core));
  } else if (nb::isinstance<PackedWeight>(core)) {
    arguments_.inputs.emplace_back(nb::cast<const PackedWeight&>(core));
  } else {
    return false;
  }
  return true;
}

bool PlainArguments::read_attribute(nb::handle value) {
  Attribute& attribute = arguments_.attributes.emplace_back();
  if (nb::isinstance<nb::float_>(value)) {
    attribute = nb::cast<double>(value);
  } else if (nb::isinstance<nb::str>(value)) {
    return nb::try_cast(value, attribute.emplace<std::string>());
  } else {
    return value.is_none();
  }
  return true;
}

}  // namespace oarlock::python
