#include "python/buffers.h"

#include <bit>
#include <string_view>

namespace oarlock::python {
namespace {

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

HeldBuffers::~HeldBuffers() {
  for (Py_buffer& buffer : buffers_) {
    PyBuffer_Release(&buffer);
  }
}

std::optional<Elements> HeldBuffers::view(nanobind::handle array) {
  if (PyObject_CheckBuffer(array.ptr()) == 0 && nanobind::isinstance<Tensor>(array)) {
    return tensors_.emplace_front(nanobind::cast<const Tensor&>(array));
  }
  Py_buffer& buffer = buffers_.emplace_front();
  if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_RECORDS_RO) != 0) {
    PyErr_Clear();
    buffers_.pop_front();
    return std::nullopt;
  }
  const std::optional<DType::Kind> kind = kind_of(buffer.format);
  if (!kind || buffer.ndim > kMaxRank) return std::nullopt;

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
  if (misfit != 0 && buffer.len > 0) return std::nullopt;
  const MutableTensorView view(buffer.buf, 0, Device{},
                               DType{*kind, static_cast<uint8_t>(8 * item)}, shape, strides);
  if (buffer.readonly != 0) return TensorView(view);
  return view;
}

}  // namespace oarlock::python
