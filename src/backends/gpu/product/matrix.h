// A matrix on the device. Its type is known only at run time, so that one kernel serves them all.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/gpu/call.h"
#include "backends/gpu/packs.h"

namespace oarlock::gpu {

constexpr DType sum_type(DType dtype) {
  return dtype == kFloat64 ? dtype : kFloat32;
}

struct Matrix {
  /// The caller knows whether it has floats or integers.
  template <class T>
  [[nodiscard]] OARLOCK_DEVICE bool holds() const {
    return dtype.bits == 8 * sizeof(T) &&
           (dtype.kind == DType::Kind::kBFloat) == std::is_same_v<T, BFloat16>;
  }

  template <class T>
  [[nodiscard]] OARLOCK_DEVICE T* at(int64_t row, int64_t column, int term = 0) const {
    return static_cast<T*>(data) + (term * term_stride + row * row_stride + column * column_stride);
  }

  [[nodiscard]] Matrix transposed() const {
    return {data, dtype, columns, rows, column_stride, row_stride, terms, term_stride};
  }

  /// Whether each row is a whole number of aligned packs.
  [[nodiscard]] bool has_packs() const {
    const int64_t count = kPackBytes / dtype.bytes();
    return column_stride == 1 && is_aligned(data) && row_stride % count == 0 &&
           columns % count == 0;
  }

  void* data = nullptr;
  DType dtype = kFloat32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 1;
  /// It may be several: a batch, or 16-bit floats that stand for their sum, the largest first.
  int terms = 1;
  int64_t term_stride = 0;
};

/// Its columns are rounded up to whole packs, which whoever fills it pads with zeros.
inline Matrix new_matrix(const Call& call, DType dtype, int64_t rows, int64_t columns,
                         int terms = 1) {
  const int64_t count = kPackBytes / dtype.bytes();
  const int64_t padded = ceil_div(columns, count) * count;
  void* data = call.room(dtype, times(rows, padded * terms));
  return {data, dtype, rows, padded, padded, 1, terms, terms == 1 ? 0 : rows * padded};
}

struct Place {
  int64_t row;
  int64_t column;
};

/// Queues `work(place)` for every four neighbours in a row, which are a thread's share of all work
/// outside the products themselves.
template <class Work>
void for_each_quad(const Call& call, const Matrix& matrix, const Work& work) {
  const int64_t in_row = ceil_div(matrix.columns, kQuad);
  call.for_each(matrix.rows * in_row, [=] __device__(int64_t quad) {
    work(Place{quad / in_row, quad % in_row * kQuad});
  });
}

template <class Real, class T>
OARLOCK_DEVICE Quad<Real> load_quad_of(const Matrix& matrix, Place place) {
  const T* first = matrix.at<T>(place.row, place.column);
  const int count = at_most(kQuad, matrix.columns - place.column);
  return widened<Real>(load_pack<T, kQuad>(first, count, matrix.column_stride));
}

/// From any type of floats that Real can hold. Beyond the row's end, it gives zeros.
template <class Real>
OARLOCK_DEVICE Quad<Real> load_quad(const Matrix& matrix, Place place) {
  if constexpr (std::is_same_v<Real, double>) {
    if (matrix.holds<double>()) return load_quad_of<Real, double>(matrix, place);
  }
  if (matrix.holds<Float16>()) return load_quad_of<Real, Float16>(matrix, place);
  if (matrix.holds<BFloat16>()) return load_quad_of<Real, BFloat16>(matrix, place);
  return load_quad_of<Real, float>(matrix, place);
}

/// From the values of a weight that was packed for an integer mode.
OARLOCK_DEVICE Quad<int32_t> load_integers(const Matrix& matrix, Place place) {
  if (matrix.holds<int8_t>()) return load_quad_of<int32_t, int8_t>(matrix, place);
  if (matrix.holds<int16_t>()) return load_quad_of<int32_t, int16_t>(matrix, place);
  return load_quad_of<int32_t, int32_t>(matrix, place);
}

template <class T>
OARLOCK_DEVICE void store_quad_of(const Matrix& matrix, Place place, const Quad<SumOf<T>>& quad,
                                  int term = 0) {
  store_pack(matrix.at<T>(place.row, place.column, term),
             at_most(kQuad, matrix.columns - place.column), narrowed<T>(quad.items));
}

/// Into a matrix whose sums are in Real, and whose column stride is 1. It stops at the row's end.
template <class Real>
OARLOCK_DEVICE void store_quad(const Matrix& matrix, Place place, const Quad<Real>& quad) {
  if constexpr (std::is_same_v<Real, float>) {
    if (matrix.holds<Float16>()) return store_quad_of<Float16>(matrix, place, quad);
    if (matrix.holds<BFloat16>()) return store_quad_of<BFloat16>(matrix, place, quad);
  }
  store_quad_of<Real>(matrix, place, quad);
}

}  // namespace oarlock::gpu
