// A matrix on the device. Its type is known only at run time, so that one kernel serves them all.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/gpu/numbers.h"

namespace oarlock::gpu::linear {

enum class Format { kFloat32, kFloat64, kFloat16, kBFloat16, kInt8, kInt16, kInt32 };

constexpr int bytes_of(Format format) {
  constexpr int kBytes[] = {4, 8, 2, 2, 1, 2, 4};
  return kBytes[static_cast<int>(format)];
}

constexpr Format sum_format(Format format) {
  return format == Format::kFloat64 ? format : Format::kFloat32;
}

inline constexpr int kPackBytes = 16;

struct Matrix {
  template <class T>
  [[nodiscard]] OARLOCK_DEVICE T* at(int64_t row, int64_t column) const {
    return static_cast<T*>(data) + (row * row_stride + column * column_stride);
  }

  template <class T>
  [[nodiscard]] OARLOCK_DEVICE Matrix term(int number) const {
    return {static_cast<T*>(data) + number * term_stride,
            format,
            rows,
            columns,
            row_stride,
            column_stride};
  }

  [[nodiscard]] Matrix transposed() const {
    return {data, format, columns, rows, column_stride, row_stride, terms, term_stride};
  }

  /// Whether each row is a whole number of aligned packs.
  [[nodiscard]] bool has_packs() const {
    const int count = kPackBytes / bytes_of(format);
    return column_stride == 1 && is_aligned(data) && row_stride % count == 0 &&
           columns % count == 0;
  }

  void* data = nullptr;
  Format format = Format::kFloat32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 1;
  /// A matrix of 16-bit floats may stand for the sum of several, the largest first.
  int terms = 1;
  int64_t term_stride = 0;
};

inline constexpr int kQuad = 4;

/// Four neighbours in a row: a thread's share of all work outside the products themselves.
template <class T>
struct alignas(sizeof(T) < 4 ? kQuad * sizeof(T) : kPackBytes) Quad {
  T items[kQuad];
};

struct Place {
  int64_t row;
  int64_t column;
};

OARLOCK_ANYWHERE int64_t count_quads(const Matrix& matrix) {
  return matrix.rows * ceil_div(matrix.columns, kQuad);
}

OARLOCK_DEVICE Place place_of_quad(const Matrix& matrix, int64_t number) {
  const int64_t in_row = ceil_div(matrix.columns, kQuad);
  return {number / in_row, number % in_row * kQuad};
}

template <class T>
OARLOCK_DEVICE bool is_one_access(const Matrix& matrix, Place place) {
  return matrix.column_stride == 1 && place.column + kQuad <= matrix.columns &&
         is_aligned(matrix.at<T>(place.row, place.column), alignof(Quad<T>));
}

template <class Real, class T>
OARLOCK_DEVICE Quad<Real> load_quad_of(const Matrix& matrix, Place place) {
  const T* first = matrix.at<T>(place.row, place.column);
  Quad<T> stored{};
  if (is_one_access<T>(matrix, place)) {
    stored = *reinterpret_cast<const Quad<T>*>(first);
  } else {
    OARLOCK_UNROLL
    for (int item = 0; item < kQuad; ++item) {
      if (place.column + item < matrix.columns) {
        stored.items[item] = first[item * matrix.column_stride];
      }
    }
  }
  Quad<Real> quad;
  OARLOCK_UNROLL
  for (int item = 0; item < kQuad; ++item) {
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): an int8_t is a number here.
    quad.items[item] = static_cast<Real>(widen(stored.items[item]));
  }
  return quad;
}

/// From any format of floats that Real can hold. Beyond the row's end, it gives zeros.
template <class Real>
OARLOCK_DEVICE Quad<Real> load_quad(const Matrix& matrix, Place place) {
  if constexpr (std::is_same_v<Real, double>) {
    if (matrix.format == Format::kFloat64) return load_quad_of<Real, double>(matrix, place);
  }
  if (matrix.format == Format::kFloat16) return load_quad_of<Real, Float16>(matrix, place);
  if (matrix.format == Format::kBFloat16) return load_quad_of<Real, BFloat16>(matrix, place);
  return load_quad_of<Real, float>(matrix, place);
}

/// From the values of a weight that was packed for an integer mode.
OARLOCK_DEVICE Quad<int32_t> load_integers(const Matrix& matrix, Place place) {
  if (matrix.format == Format::kInt8) return load_quad_of<int32_t, int8_t>(matrix, place);
  if (matrix.format == Format::kInt16) return load_quad_of<int32_t, int16_t>(matrix, place);
  return load_quad_of<int32_t, int32_t>(matrix, place);
}

template <class T>
OARLOCK_DEVICE void store_quad_of(const Matrix& matrix, Place place, const Quad<SumOf<T>>& quad) {
  Quad<T> stored;
  OARLOCK_UNROLL
  for (int item = 0; item < kQuad; ++item) {
    stored.items[item] = narrow<T>(quad.items[item]);
  }
  T* first = matrix.at<T>(place.row, place.column);
  if (is_one_access<T>(matrix, place)) {
    *reinterpret_cast<Quad<T>*>(first) = stored;
    return;
  }
  OARLOCK_UNROLL
  for (int item = 0; item < kQuad; ++item) {
    if (place.column + item < matrix.columns) first[item] = stored.items[item];
  }
}

/// Into a matrix whose sums are in Real, and whose column stride is 1. It stops at the row's end.
template <class Real>
OARLOCK_DEVICE void store_quad(const Matrix& matrix, Place place, const Quad<Real>& quad) {
  if constexpr (std::is_same_v<Real, float>) {
    if (matrix.format == Format::kFloat16) return store_quad_of<Float16>(matrix, place, quad);
    if (matrix.format == Format::kBFloat16) return store_quad_of<BFloat16>(matrix, place, quad);
  }
  store_quad_of<Real>(matrix, place, quad);
}

}  // namespace oarlock::gpu::linear
