#include "python/arguments.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <type_traits>

#include "base/message.h"
#include "core/call.h"
#include "core/numbers.h"
#include "python/arrays.h"
#include "python/dlpack.h"

namespace oarlock::python {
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

std::optional<AnyArray> read_outline(nb::handle value, nb::handle guess) {
  static constexpr char kNoElements = 0;
  const std::optional<DType> dtype = dtype_named(nb::cast<std::string>(value[0]));
  if (!dtype || nb::len(nb::object(value[1])) > kMaxRank) return std::nullopt;
  Dims shape;
  for (const nb::handle size : value[1]) {
    shape.push_back(
        nb::cast<int64_t>(PyLong_CheckExact(size.ptr()) ? nb::borrow(size) : guess(size)));
  }
  return TensorView(&kNoElements, 0, {}, *dtype, shape, row_major_strides(shape));
}

}  // namespace

bool ArgumentReader::read(const nb::tuple& values) {
  const size_t inputs = op_.inputs.size();
  if (values.size() != inputs + op_.attributes.size()) return false;
  arguments.inputs.reserve(inputs);
  arguments.attributes.reserve(op_.attributes.size());
  for (size_t place = 0; place < values.size(); ++place) {
    if (!(place < inputs ? read_input(op_.inputs[place], values[place])
                         : read_attribute(op_.attributes[place - inputs], values[place]))) {
      return false;
    }
  }
  if (!long_integers_.empty()) read_long_integers(values);
  return true;
}

Arguments ArgumentReader::require(const nb::tuple& values, nb::handle unwanted) {
  if (!read(values)) fail<TypeError>(op_.name, "an argument cannot be read");
  arguments.unwanted = nb::cast<std::vector<std::string>>(unwanted);
  return std::move(arguments);
}

bool ArgumentReader::read_input(const Operand& operand, nb::handle value) {
  std::vector<Input>& inputs = arguments.inputs;
  if (value.is_none()) {
    inputs.emplace_back();
  } else if (operand.is(trait::kList) && is_list_or_tuple(value)) {
    TensorList list;
    for (const nb::handle item : value) {
      const std::optional<AnyArray> array = read_one(operand, held_.emplace_back(nb::borrow(item)));
      if (!array) return false;
      list.tensors.push_back(array->values());
    }
    inputs.emplace_back(std::move(list));
  } else if (std::optional<AnyArray> array = read_one(operand, value)) {
    inputs.emplace_back(*std::move(array));
  } else if (operand.is(trait::kAnyType) && PyLong_CheckExact(value.ptr())) {
    long_integers_.push_back(inputs.size());
    inputs.emplace_back(0);
  } else if (const nb::object core = nb::getattr(value, "_core", nb::none());
             nb::isinstance<Pattern>(core)) {
    inputs.emplace_back(nb::cast<const Pattern&>(core));
  } else if (nb::isinstance<PackedWeight>(core)) {
    inputs.emplace_back(nb::cast<const PackedWeight&>(core));
  } else {
    return false;
  }
  return true;
}

std::optional<AnyArray> ArgumentReader::read_one(const Operand& operand, nb::handle value) {
  if (guess_ && PyTuple_Check(value.ptr())) return read_outline(value, guess_);
  // A subclass may hold more than its memory shows, as a masked array does.
  if (is_numpy(value) && !is_plain_numpy(value)) return std::nullopt;
  if (operand.is(trait::kAnyType) || PyTuple_Check(value.ptr()))
    return read_array(op_.name, operand.name, value);
  return read_elements(op_.name, operand.name, value);
}

/// As a float, an integer too large for any type still goes with floats.
void ArgumentReader::read_long_integers(const nb::tuple& values) {
  const bool takes_floats = is_inexact(Call(op_, arguments, guess_.is_valid()).dtype);
  for (const size_t place : long_integers_) {
    double number = 0;
    if (!takes_floats || !nb::try_cast(values[place], number)) {
      fail(op_.name, op_.inputs[place].name, " has ",
           nb::cast<int64_t>(values[place].attr("bit_length")()), " bits, but must fit in ",
           takes_floats ? "a float" : "64");
    }
    arguments.inputs[place] = number;
  }
}

bool ArgumentReader::read_attribute(const AttributeSlot& slot, nb::handle value) {
  using enum AttributeSlot::Kind;
  Attribute& attribute = arguments.attributes.emplace_back();
  const bool is_list = slot.is(trait::kList);
  if (value.is_none()) return true;
  if (slot.kind == kText) return read_as<std::string>(is_list, value, attribute);
  if (slot.kind == kInteger) return read_as<int64_t>(is_list, value, attribute);
  if (slot.kind == kBool) return read_as<bool>(is_list, value, attribute);
  return read_as<double>(is_list, value, attribute);
}

}  // namespace oarlock::python
