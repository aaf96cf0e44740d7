// A tensor of any rank and strides, read or written as a list of matrices.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "core/integers.h"
#include "core/layout.h"
#include "core/numbers.h"
#include "oarlock/tensor.h"
#include "ops/inverse/second_look/matrix.h"

namespace oarlock::inversion {

/// Unlike std::conj, this leaves a real number real.
template <class T>
T conjugate(T value) {
  if constexpr (kPartsOf<T> == 2) value = std::conj(value);
  return value;
}

/// T is const for an input, whose view may also hold integers. The view must outlive this.
template <class T>
class Matrices {
 public:
  using Value = std::remove_const_t<T>;
  using View = std::conditional_t<std::is_const_v<T>, TensorView, MutableTensorView>;

  explicit Matrices(const View& view)
      : view(view),
        batch(view.shape(), view.strides(), 2),
        n(view.shape()[view.rank() - 2]),
        columns(view.shape()[view.rank() - 1]),
        stride(view.strides()[view.rank() - 2]),
        step(view.strides()[view.rank() - 1]) {
    settle_single_steps();
  }

  [[nodiscard]] int64_t entries() const { return n * columns; }

  /// Whether operator[] leads to contiguous rows, which are `stride` apart.
  [[nodiscard]] bool has_dense_rows() const { return holds_values() && step == 1 && !conjugates_; }
  /// Whether it leads to one row-major matrix after another.
  [[nodiscard]] bool is_dense() const {
    return has_dense_rows() && stride == columns && batch.has_stride(entries());
  }

  /// For an input.
  [[nodiscard]] Matrices adjoint() const {
    Matrices result = *this;
    std::swap(result.n, result.columns);
    std::swap(result.stride, result.step);
    result.settle_single_steps();
    result.conjugates_ = kPartsOf<Value> == 2 && !conjugates_;
    return result;
  }

  T* operator[](int64_t index) const { return reinterpret_cast<T*>(view.bytes()) + batch[index]; }

  /// Copies some matrices to dense memory.
  void read(int64_t first, int64_t count, Value* to) const {
    const auto read_from = [&](const auto* data) {
      for (int64_t index = 0; index < count; ++index) {
        read_one(data + batch[first + index], to + index * entries());
      }
    };
    if constexpr (std::is_same_v<Value, double>) {
      if (!holds_values()) {
        visit_integers(view, read_from);
        // Any byte but 0 is true.
        const auto is_odd = [](double x) { return x > 1; };
        if (view.dtype() == kBool) std::replace_if(to, to + count * entries(), is_odd, 1);
        return;
      }
    }
    read_from(reinterpret_cast<const Value*>(view.bytes()));
    if (conjugates_) std::transform(to, to + count * entries(), to, conjugate<Value>);
  }

  /// Copies them back. An output's rows are contiguous.
  void write(int64_t first, int64_t count, const Value* from) const {
    const int64_t run = stride == columns ? entries() : columns;
    for (int64_t index = first; index < first + count; ++index) {
      T* to = (*this)[index];
      for (const Value* end = from + entries(); from < end; from += run, to += stride) {
        std::copy_n(from, run, to);
      }
    }
  }

  void fill(int64_t index, Value value) const {
    for (int64_t row = 0; row < n; ++row) {
      std::fill_n((*this)[index] + row * stride, columns, value);
    }
  }

  /// A matrix where it lies, or else in `copy`, which needs room unless has_dense_rows().
  [[nodiscard]] second_look::Matrix matrix(int64_t index, Value* copy = nullptr) const {
    if (has_dense_rows()) return matrix_at(const_cast<Value*>((*this)[index]), stride);
    read(index, 1, copy);
    return matrix_at(copy, columns);
  }
  [[nodiscard]] second_look::Matrix matrix_at(Value* data, int64_t own_stride) const {
    return {data, own_stride * kPartsOf<Value>, static_cast<int>(n), kPartsOf<Value>,
            std::is_same_v<RealOf<Value>, double>};
  }

  const View& view;
  BatchOffsets batch;
  int64_t n;  ///< rows
  int64_t columns;
  int64_t stride;
  int64_t step;  ///< from a column to the next

 private:
  void settle_single_steps() {
    if (n <= 1) stride = columns;
    if (columns <= 1) step = 1;
  }

  [[nodiscard]] bool holds_values() const { return view.dtype() == dtype_of<Value>(); }

  template <class Stored>
  void read_one(const Stored* from, Value* to) const {
    // Narrow strips use all of each cache line, whichever way the matrix lies.
    const int64_t strip = std::abs(step) <= std::abs(stride) ? columns : 16;
    for (int64_t first = 0; first < columns; first += strip) {
      const int64_t end = std::min(first + strip, columns);
      for (int64_t row = 0; row < n; ++row) {
        for (int64_t column = first; column < end; ++column) {
          to[row * columns + column] = static_cast<Value>(from[row * stride + column * step]);
        }
      }
    }
  }

  bool conjugates_ = false;
};

}  // namespace oarlock::inversion
