// Strided views of the caller's memory, and tensors that own theirs.
//
//   std::vector<float> data(8 * 128 * 64);
//   TensorView heads(data, {8, 128, 64});
//   TensorView interleaved(data.data(), {8, 128, 64}, {64, 8 * 64, 1});
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <utility>

#include "oarlock/dtype.h"
#include "oarlock/export.h"
#include "oarlock/half.h"

namespace oarlock {

inline constexpr int kMaxRank = 16;

/// A shape, or its strides.
class OARLOCK_API Dims {
 public:
  Dims() = default;
  Dims(std::initializer_list<int64_t> values) : Dims(std::span(values.begin(), values.size())) {}
  explicit Dims(std::span<const int64_t> values);

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] const int64_t* begin() const { return values_.data(); }
  [[nodiscard]] const int64_t* end() const { return values_.data() + size_; }
  int64_t operator[](int axis) const { return values_[axis]; }
  int64_t& operator[](int axis) { return values_[axis]; }
  void push_back(int64_t value);

  /// The axes from `first` up to, and without, `last`.
  [[nodiscard]] Dims slice(int first, int last) const {
    return Dims(std::span(begin() + first, begin() + last));
  }
  bool operator==(const Dims& other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }

 private:
  std::array<int64_t, kMaxRank> values_{};
  int size_ = 0;
};

/// Such as "[2, 8, 128]".
OARLOCK_API std::string to_string(const Dims& dims);

/// The product of the sizes. Throws if one is negative, or if it overflows.
OARLOCK_API int64_t element_count(const Dims& shape);

OARLOCK_API Dims row_major_strides(const Dims& shape);

struct Device {
  /// The numbers are DLPack's. A plug-in may bring another.
  enum class Kind : int32_t { kCpu = 1, kCuda = 2, kOpenCl = 4, kHip = 10 };

  Kind kind = Kind::kCpu;
  int32_t index = 0;

  [[nodiscard]] bool is_cpu() const { return kind == Kind::kCpu; }
  bool operator==(const Device&) const = default;
};

/// Such as "cpu" or "cuda:0".
OARLOCK_API std::string to_string(Device device);

namespace detail {
OARLOCK_API void check_view(const void* handle, const Dims& shape, const Dims& strides);
OARLOCK_API void check_element_count(size_t count, const Dims& shape);
OARLOCK_API void check_readable_as(DType wanted, DType dtype, Device device);
}  // namespace detail

/// Elements that someone else owns. Strides count elements, and may be negative or zero.
/// Use it as TensorView, which reads, or as MutableTensorView.
template <class Void>
class BasicTensorView {
 public:
  /// Any memory on any device. Off the CPU, `handle` need not be an address.
  BasicTensorView(Void* handle, int64_t byte_offset, Device device, DType dtype, const Dims& shape,
                  const Dims& strides)
      : handle_(handle),
        byte_offset_(byte_offset),
        device_(device),
        dtype_(dtype),
        shape_(shape),
        strides_(strides) {
    detail::check_view(handle, shape, strides);
  }

  template <class T>
  BasicTensorView(T* data, const Dims& shape, const Dims& strides)
      : BasicTensorView(data, 0, Device{}, dtype_of<T>(), shape, strides) {}

  template <class T>
  BasicTensorView(T* data, const Dims& shape)
      : BasicTensorView(data, shape, row_major_strides(shape)) {}

  /// A vector, array or span, which must hold exactly the shape's elements.
  template <class Container, class = typename Container::iterator>
  BasicTensorView(Container& values, const Dims& shape)
      : BasicTensorView(std::data(values), shape) {
    detail::check_element_count(std::size(values), shape);
  }

  /// A vector, array or span, as one dimension.
  template <class Container, class = typename Container::iterator>
  BasicTensorView(Container& values)
      : BasicTensorView(std::data(values), {static_cast<int64_t>(std::size(values))}) {}

  /// A mutable view can stand wherever a read-only one does.
  template <class Other, class = std::enable_if_t<std::is_convertible_v<Other*, Void*>>>
  BasicTensorView(const BasicTensorView<Other>& other)
      : handle_(other.handle()),
        byte_offset_(other.byte_offset()),
        device_(other.device()),
        dtype_(other.dtype()),
        shape_(other.shape()),
        strides_(other.strides()) {}

  [[nodiscard]] Void* handle() const { return handle_; }
  [[nodiscard]] int64_t byte_offset() const { return byte_offset_; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] const Dims& shape() const { return shape_; }
  [[nodiscard]] const Dims& strides() const { return strides_; }
  [[nodiscard]] int rank() const { return shape_.size(); }
  [[nodiscard]] int64_t size() const { return element_count(shape_); }

  /// The address of the first element, for a view on the CPU.
  [[nodiscard]] auto* bytes() const {
    return static_cast<Element<std::byte>*>(handle_) + byte_offset_;
  }

  /// The first element. Throws unless the view is on the CPU and holds T.
  template <class T>
  [[nodiscard]] auto* data() const {
    detail::check_readable_as(dtype_of<T>(), dtype_, device_);
    return reinterpret_cast<Element<T>*>(bytes());
  }

  /// The same memory, read another way.
  [[nodiscard]] BasicTensorView with_layout(const Dims& shape, const Dims& strides) const {
    return {handle_, byte_offset_, device_, dtype_, shape, strides};
  }

 private:
  template <class T>
  using Element = std::conditional_t<std::is_const_v<Void>, const T, T>;

  Void* handle_;
  int64_t byte_offset_;
  Device device_;
  DType dtype_;
  Dims shape_;
  Dims strides_;
};

using TensorView = BasicTensorView<const void>;
using MutableTensorView = BasicTensorView<void>;

/// A row-major tensor that keeps its memory alive. Copies share that memory.
class OARLOCK_API Tensor : public MutableTensorView {
 public:
  /// The elements start with no particular value.
  Tensor(DType dtype, const Dims& shape, Device device = {});

  /// All the elements. Throws unless they are of type T.
  template <class T>
  [[nodiscard]] std::span<T> values() const {
    return {data<T>(), static_cast<size_t>(size())};
  }

 private:
  Tensor(std::shared_ptr<void> memory, DType dtype, const Dims& shape, Device device)
      : MutableTensorView(memory.get(), 0, device, dtype, shape, row_major_strides(shape)),
        memory_(std::move(memory)) {}

  std::shared_ptr<void> memory_;
};

}  // namespace oarlock
