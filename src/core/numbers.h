// Moving and converting elements whose type is known only at run time.
#pragma once

#include <complex>
#include <cstddef>
#include <cstdint>

#include "oarlock/any_array.h"
#include "oarlock/tensor.h"

namespace oarlock {

/// An element as something to copy.
template <int kBytes>
struct __attribute__((may_alias)) Item {
  std::byte bytes[kBytes];
};

inline constexpr int kLargestItem = 16;

template <class Visit>
void visit_item(DType dtype, Visit visit) {
  switch (dtype.bytes()) {
    case 1:
      return visit(Item<1>{});
    case 2:
      return visit(Item<2>{});
    case 4:
      return visit(Item<4>{});
    case 8:
      return visit(Item<8>{});
    default:
      return visit(Item<kLargestItem>{});
  }
}

constexpr bool is_complex(DType dtype) {
  return dtype.kind == DType::Kind::kComplex;
}

constexpr bool is_inexact(DType dtype) {
  return dtype.kind == DType::Kind::kFloat || is_complex(dtype);
}

/// Calls `visit` with a real or complex number of this type, in single or double precision.
template <class Visit>
auto visit_inexact(DType dtype, Visit visit) {
  if (dtype == kFloat32) return visit(float{});
  if (dtype == kFloat64) return visit(double{});
  return dtype == kComplex64 ? visit(std::complex<float>{}) : visit(std::complex<double>{});
}

/// Likewise for any type that arithmetic is done in. Any 64-bit integer is int64.
template <class Visit>
auto visit_arithmetic(DType dtype, Visit visit) {
  if (is_inexact(dtype)) return visit_inexact(dtype, visit);
  return dtype.bits == 32 ? visit(int32_t{}) : visit(int64_t{});
}

/// The type of a complex number's parts. Any other type is its own.
constexpr DType real_type(DType dtype) {
  if (!is_complex(dtype)) return dtype;
  return {DType::Kind::kFloat, static_cast<uint8_t>(dtype.bits / 2)};
}

template <class T>
using RealOf = decltype(std::real(T{}));

/// How many real numbers make a T.
template <class T>
inline constexpr int kPartsOf = is_complex(dtype_of<T>()) ? 2 : 1;

/// Elements at even steps.
struct Strip {
  Strip(const void* data, DType dtype, int64_t step = 1)
      : data(static_cast<const std::byte*>(data)), dtype(dtype), step(step) {}
  /// Along the last dimension.
  explicit Strip(const TensorView& view)
      : Strip(view.bytes(), view.dtype(), view.rank() > 0 ? view.strides()[view.rank() - 1] : 0) {}

  [[nodiscard]] Strip from(int64_t first) const {
    return {data + first * step * dtype.bytes(), dtype, step};
  }
  [[nodiscard]] bool is_plain(DType wanted) const { return dtype == wanted && step == 1; }
  /// For elements that are known to be writable.
  [[nodiscard]] void* writable() const { return const_cast<std::byte*>(data); }

  const std::byte* data;
  DType dtype;
  int64_t step;
};

inline Strip matrix_row(const TensorView& matrix, int64_t row) {
  return {matrix.bytes() + row * matrix.strides()[0] * matrix.dtype().bytes(), matrix.dtype(),
          matrix.strides()[1]};
}

/// Writes `count` elements side by side, in `dtype`: their own type, or one that arithmetic is done
/// in. Floats never become integers, and a complex number becomes real by losing its imaginary
/// part.
void convert(const Strip& from, int64_t count, DType dtype, void* to);

/// Likewise, for the elements at `places`, which are int32 or int64.
template <class Place>
void convert_at(const Strip& from, const Place* places, int64_t count, DType dtype, void* to);

/// The elements where they lie, if they are side by side in `dtype`, or else in `scratch`.
inline const void* plain_or_converted(const Strip& from, int64_t count, DType dtype,
                                      void* scratch) {
  if (from.is_plain(dtype)) return from.data;
  convert(from, count, dtype, scratch);
  return scratch;
}

/// Writes `count` elements of one type to `step` apart.
void scatter(const void* from, int64_t count, DType dtype, void* to, int64_t step);

/// Likewise, to `places`, which are int32 or int64. `to` is at place `first`.
template <class Place>
void scatter_at(const void* from, const Place* places, int64_t count, DType dtype, void* to,
                int64_t first = 0) {
  visit_item(dtype, [=]<class T>(T) {
    const T* items = static_cast<const T*>(from);
    T* target = static_cast<T*>(to);
    const Place* own = places;
    for (int64_t item = 0, end = count, start = first; item < end; ++item) {
      target[own[item] - start] = items[item];
    }
  });
}

/// Adds to each of `sums` its term. Integers wrap.
void add_to(void* sums, const void* terms, int64_t count, DType dtype);

/// A row-major copy in `dtype`, made on several threads.
Tensor converted(const TensorView& from, DType dtype);

/// With all dimensions but the first made one. That takes a copy if no stride steps through them.
Elements as_matrix(const Elements& elements);

/// Filled on several threads.
Tensor zeros(DType dtype, const Dims& shape);

}  // namespace oarlock
