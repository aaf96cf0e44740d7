// Moving rows between the caller's tensors and the kernels' scratch. This is the only place that
// reads the storage type; everything after it works in the type of the sums.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <type_traits>

#include "backends/cpu/simd_math.h"
#include "base/arithmetic.h"
#include "base/memory.h"
#include "ops/attention/problem.h"

OARLOCK_BEGIN_TARGET

template <class Storage>
using SumOf = std::conditional_t<std::is_same_v<Storage, double>, double, float>;

/// Scratch rows, each padded to whole vectors.
template <class T>
class PaddedRows {
 public:
  PaddedRows(int64_t rows, int width)
      : stride_(round_up(width, kLanes<T>)), values_(rows * stride_) {}

  [[nodiscard]] int stride() const { return stride_; }
  T* operator[](int64_t row) const { return values_.data() + row * stride_; }
  void clear(int64_t first, int64_t rows) const { std::fill_n((*this)[first], rows * stride_, T{0}); }

 private:
  int stride_;
  Buffer<T> values_;
};

/// Copies a row times `factor`, and pads it with zeros.
template <class T, class Storage>
OARLOCK_INLINE void read_row(const Storage* from, int64_t stride, int width, T factor, T* to) {
  int column = 0;
  if (stride == 1) {
    for (; column + kLanes<T> <= width; column += kLanes<T>) {
      store(to + column, load(from + column) * factor);
    }
    if (column < width) store(to + column, load_first(from + column, width - column) * factor);
    return;
  }
  if (width % kLanes<T> != 0) store(to + width - width % kLanes<T>, Vec<T>{});
  for (; column < width; ++column) {
    to[column] = from[column * stride] * factor;
  }
}

/// Copies a padded row times `factor`.
template <class T, class Storage>
OARLOCK_INLINE void write_row(const T* from, int width, T factor, Storage* to) {
  int column = 0;
  for (; column + kLanes<T> <= width; column += kLanes<T>) {
    store(to + column, load(from + column) * factor);
  }
  if (column < width) store_first(to + column, load(from + column) * factor, width - column);
}

/// Gives the rows of keys or of values as contiguous sums' types: in place if they are, else copied.
template <class Storage>
class RowLoader {
 public:
  using T = SumOf<Storage>;

  /// How far past its count a list of rows may be read. It repeats its last row there.
  static constexpr int kOverrun = 32;

  RowLoader(const attention::Heads<const Storage>& tensor, int width, int capacity)
      : tensor_(tensor),
        width_(width),
        in_place_(tensor.column_stride == 1 || width <= 1),
        rows_(capacity + kOverrun),
        copies_(in_place_ ? 0 : capacity, width) {}

  void choose_head(int64_t batch, int64_t head) { head_ = tensor_.row(batch, head, 0); }

  /// At least one key. The rows are valid until the next call.
  const T* const* load_rows(const int32_t* keys, int count) {
    const T** rows = rows_.data();
    const Storage* head = head_;
    const int64_t stride = tensor_.row_stride;
    if (in_place_) {
      for (int i = 0; i < count; ++i) {
        rows[i] = head + keys[i] * stride;
      }
    } else {
      for (int i = 0; i < count; ++i) {
        read_row(head + keys[i] * stride, tensor_.column_stride, width_, T{1}, copies_[i]);
        rows[i] = copies_[i];
      }
    }
    std::fill_n(rows + count, kOverrun, rows[count - 1]);
    return rows;
  }

 private:
  attention::Heads<const Storage> tensor_;
  int width_;
  bool in_place_;
  const Storage* head_ = nullptr;
  Buffer<const T*> rows_;
  PaddedRows<T> copies_;
};

/// Writes the transpose of a matrix whose sides are whole vectors.
template <class T>
OARLOCK_NOINLINE void transpose_matrix(const T* from, int rows, int columns, T* to) {
  for (int64_t row = 0; row < rows; row += kLanes<T>) {
    for (int64_t column = 0; column < columns; column += kLanes<T>) {
      Vec<T> square[kLanes<T>];
      OARLOCK_UNROLL
      for (int i = 0; i < kLanes<T>; ++i) {
        square[i] = load(from + (row + i) * columns + column);
      }
      transpose(square);
      OARLOCK_UNROLL
      for (int i = 0; i < kLanes<T>; ++i) {
        store(to + (column + i) * rows + row, square[i]);
      }
    }
  }
}

OARLOCK_END_TARGET
