// A tensor of any rank and strides, read or written as a list of square matrices.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "core/integers.h"
#include "core/layout.h"
#include "core/numbers.h"
#include "oarlock/tensor.h"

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
        n(view.shape()[view.rank() - 1]),
        stride(n > 1 ? view.strides()[view.rank() - 2] : 1),
        step(n > 1 ? view.strides()[view.rank() - 1] : 1) {}

  /// Whether operator[] leads to contiguous rows, which are `stride` apart.
  [[nodiscard]] bool has_dense_rows() const { return holds_values() && step == 1; }
  /// Whether it leads to one row-major matrix after another.
  [[nodiscard]] bool is_dense() const {
    return has_dense_rows() && stride == n && batch.has_stride(n * n);
  }

  [[nodiscard]] Matrices transposed() const {
    Matrices result = *this;
    std::swap(result.stride, result.step);
    return result;
  }

  T* operator[](int64_t index) const { return reinterpret_cast<T*>(view.bytes()) + batch[index]; }

  /// Copies some matrices to dense memory.
  void read(int64_t first, int64_t count, Value* to) const {
    const auto read_from = [&](const auto* data) {
      for (int64_t index = 0; index < count; ++index) {
        read_one(data + batch[first + index], to + index * n * n);
      }
    };
    if constexpr (std::is_same_v<Value, double>) {
      if (!holds_values()) {
        visit_integers(view, read_from);
        // Any byte but 0 is true.
        if (view.dtype() == kBool)
          std::replace_if(
              to, to + count * n * n, [](double x) { return x > 1; }, 1);
        return;
      }
    }
    read_from(reinterpret_cast<const Value*>(view.bytes()));
  }

  /// Copies them back. An output's rows are contiguous.
  void write(int64_t first, int64_t count, const Value* from) const {
    const int64_t run = stride == n ? n * n : n;
    for (int64_t index = first; index < first + count; ++index) {
      T* to = (*this)[index];
      for (const Value* end = from + n * n; from < end; from += run, to += stride) {
        std::copy_n(from, run, to);
      }
    }
  }

  const View& view;
  BatchOffsets batch;
  int64_t n;
  int64_t stride;
  int64_t step;  ///< from a column to the next

 private:
  [[nodiscard]] bool holds_values() const { return view.dtype() == dtype_of<Value>(); }

  template <class Stored>
  void read_one(const Stored* from, Value* to) const {
    // Narrow strips use all of each cache line, whichever way the matrix lies.
    const int64_t strip = std::abs(step) <= std::abs(stride) ? n : 16;
    for (int64_t first = 0; first < n; first += strip) {
      const int64_t end = std::min(first + strip, n);
      for (int64_t row = 0; row < n; ++row) {
        for (int64_t column = first; column < end; ++column) {
          to[row * n + column] = static_cast<Value>(from[row * stride + column * step]);
        }
      }
    }
  }
};

}  // namespace oarlock::inversion
