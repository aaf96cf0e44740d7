#include "python/plain_arguments.h"

#include <nanobind/stl/complex.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <type_traits>

#include "python/dlpack.h"

namespace oarlock::python {

namespace nb = nanobind;

namespace {

bool is_list_or_tuple(nb::handle value) {
  return PyList_CheckExact(value.ptr()) || PyTuple_CheckExact(value.ptr());
}

template <class T>
bool read_single(nb::handle value, T& into) {
  const bool is_int = PyLong_CheckExact(value.ptr());
  if constexpr (std::is_same_v<T, double>) {
    return (is_int || PyFloat_Check(value.ptr())) && nb::try_cast(value, into);
  } else {
    return is_int == std::is_same_v<T, int64_t> && nb::try_cast(value, into, /*convert=*/false);
  }
}

template <class T>
bool read_as(bool is_list, nb::handle value, Attribute& attribute) {
  if (!is_list) return read_single(value, attribute.emplace<T>());
  if (!is_list_or_tuple(value)) return false;
  std::vector<T>& items = attribute.emplace<std::vector<T>>();
  for (const nb::handle each : value) {
    T item{};
    if (!read_single(each, item)) return false;
    items.push_back(std::move(item));
  }
  return true;
}

std::optional<Elements> read_outline(nb::handle value) {
  static constexpr char kNoElements = 0;
  if (!nb::isinstance<nb::tuple>(value)) return std::nullopt;
  const std::optional<DType> dtype = dtype_named(nb::cast<std::string>(value[0]));
  const auto sizes = nb::cast<std::vector<int64_t>>(value[1]);
  if (!dtype || sizes.size() > kMaxRank) return std::nullopt;
  return TensorView(&kNoElements, 0, {}, *dtype, Dims(sizes), row_major_strides(Dims(sizes)));
}

}  // namespace

std::optional<AnyArray> read_number(nb::handle value) {
  if (nb::isinstance<nb::bool_>(value)) return nb::cast<bool>(value);
  if (PyFloat_CheckExact(value.ptr())) return nb::cast<double>(value);
  if (PyComplex_CheckExact(value.ptr())) return nb::cast<std::complex<double>>(value);
  if (!PyLong_CheckExact(value.ptr())) return std::nullopt;
  if (int64_t whole = 0; nb::try_cast(value, whole)) return whole;
  if (uint64_t whole = 0; nb::try_cast(value, whole)) return whole;
  return std::nullopt;
}

bool PlainArguments::read(const Operator& op, const nb::tuple& values) {
  const size_t inputs = op.inputs.size();
  if (values.size() != inputs + op.attributes.size()) return false;
  arguments_.inputs.reserve(inputs);
  arguments_.attributes.reserve(op.attributes.size());
  for (size_t place = 0; place < values.size(); ++place) {
    const nb::handle value = values[place];
    if (!(place < inputs ? read_input(op.name, op.inputs[place], value)
                         : read_attribute(op.attributes[place - inputs], value))) {
      return false;
    }
  }
  return true;
}

bool PlainArguments::read_input(std::string_view who, const Operand& operand, nb::handle value) {
  if (value.is_none()) {
    arguments_.inputs.emplace_back();
  } else if (operand.is_list && is_list_or_tuple(value)) {
    TensorList list;
    for (const nb::handle item : value) {
      const std::optional<Elements> view = read_array(who, operand.name, item);
      if (!view) return false;
      list.tensors.push_back(*view);
    }
    arguments_.inputs.emplace_back(std::move(list));
  } else if (const std::optional<Elements> view = read_array(who, operand.name, value)) {
    arguments_.inputs.emplace_back(std::in_place_type<TensorView>, *view);
  } else if (operand.kind == Operand::Kind::kAny) {
    const std::optional<AnyArray> number = read_number(value);
    if (!number) return false;
    arguments_.inputs.emplace_back(AnyArrayInput{*number});
  } else {
    return read_own_object(value);
  }
  return true;
}

std::optional<Elements> PlainArguments::read_array(std::string_view who, std::string_view name,
                                                   nb::handle value) {
  if (form_ == Arrays::kOutlines) return read_outline(value);
  if (form_ == Arrays::kCapsules && PyCapsule_CheckExact(value.ptr()))
    return view_of_capsule(who, name, value);
  if (!is_plain_numpy(value) && !nb::isinstance<Tensor>(value)) return std::nullopt;
  return arrays_.view(value);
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

bool PlainArguments::read_attribute(const AttributeSlot& slot, nb::handle value) {
  using enum AttributeSlot::Kind;
  Attribute& attribute = arguments_.attributes.emplace_back();
  if (value.is_none()) return true;
  if (slot.kind == kText) return read_as<std::string>(slot.is_list, value, attribute);
  if (slot.kind == kInteger) return read_as<int64_t>(slot.is_list, value, attribute);
  if (slot.kind == kBool) return read_as<bool>(slot.is_list, value, attribute);
  return read_as<double>(slot.is_list, value, attribute);
}

}  // namespace oarlock::python
