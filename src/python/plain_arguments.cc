#include "python/plain_arguments.h"

#include <nanobind/stl/string.h>

#include <algorithm>
#include <bit>
#include <optional>
#include <string_view>

namespace oarlock::python {
namespace {

namespace nb = nanobind;

/// From a format of the buffer protocol. The item's size gives the bits.
std::optional<DType::Kind> kind_of(std::string_view format) {
  using enum DType::Kind;
  constexpr char kNativeOrder = std::endian::native == std::endian::little ? '<' : '>';
  if (format.starts_with(kNativeOrder) || format.starts_with('=')) format.remove_prefix(1);
  if (format == "Zf" || format == "Zd") return kComplex;
  if (format.size() != 1) return std::nullopt;
  const auto is_among = [&](std::string_view codes) { return codes.find(format[0]) != codes.npos; };
  if (is_among("fde")) return kFloat;
  if (is_among("bhilq")) return kInt;
  if (is_among("BHILQ")) return kUInt;
  return is_among("?") ? std::optional(DType::Kind::kBool) : std::nullopt;
}

}  // namespace

PlainArguments::~PlainArguments() {
  for (Py_buffer& buffer : buffers_) {
    PyBuffer_Release(&buffer);
  }
}

bool PlainArguments::read(const Operator& op, const nb::tuple& values, nb::handle array_type) {
  const size_t inputs = std::min(op.inputs.size(), values.size());
  arguments_.inputs.reserve(inputs);
  arguments_.attributes.reserve(values.size() - inputs);
  buffers_.reserve(inputs);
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
  Py_buffer& buffer = buffers_.emplace_back();
  if (PyObject_GetBuffer(value.ptr(), &buffer, PyBUF_RECORDS_RO) != 0) {
    PyErr_Clear();
    buffers_.pop_back();
    return false;
  }
  const std::optional<DType::Kind> kind = kind_of(buffer.format);
  if (!kind || buffer.ndim > kMaxRank) return false;

  const auto item = static_cast<size_t>(buffer.itemsize);
  const size_t alignment = kind == DType::Kind::kComplex ? item / 2 : item;
  size_t misfit = reinterpret_cast<uintptr_t>(buffer.buf) & (alignment - 1);
  Dims shape;
  Dims strides;
  for (int axis = 0; axis < buffer.ndim; ++axis) {
    shape.push_back(buffer.shape[axis]);
    strides.push_back(buffer.strides[axis] >> std::countr_zero(item));
    if (buffer.shape[axis] > 1) misfit |= buffer.strides[axis] & (item - 1);
  }
  if (misfit != 0 && buffer.len > 0) return false;
  arguments_.inputs.emplace_back(std::in_place_type<TensorView>, buffer.buf, 0, Device{},
                                 DType{*kind, static_cast<uint8_t>(8 * item)}, shape, strides);
  return true;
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
