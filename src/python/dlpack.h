// The tensors of frameworks, to and from DLPack's capsules, which unlike NumPy carry bfloat16.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string_view>

#include "oarlock/any_array.h"

namespace oarlock::python {

/// Nothing, unless it is a capsule of aligned numbers, with or without a version. The capsule is
/// not used up, so the view is valid for as long as that lives. One that has elements but no memory
/// is refused, as the argument `name` of `who`.
std::optional<Elements> view_of_capsule(std::string_view who, std::string_view name,
                                        nanobind::handle value);

/// The elements must have an owner. Only a consumer that knows no version gets a capsule without.
nanobind::object to_capsule(const Elements& elements, bool has_version = true);

/// The type of this name, if it is one that an array of numbers can have.
std::optional<DType> dtype_named(std::string_view name);

}  // namespace oarlock::python
