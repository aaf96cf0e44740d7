// A tensor of any rank, read as a matrix.
#pragma once

#include <cstdint>
#include <memory>
#include <type_traits>

#include "core/layout.h"
#include "oarlock/tensor.h"

namespace oarlock {

/// The last dimension gives the columns, and all the others count the rows.
template <class T>
class Rows {
 public:
  Rows(T* data, int64_t count, int64_t width, int64_t stride, int64_t step = 1)
      : data(data), count(count), width(width), stride(stride), step(width > 1 ? step : 1) {}

  template <class Void>
  explicit Rows(const BasicTensorView<Void>& view)
      : Rows(view.template data<std::remove_const_t<T>>(), 0, view.shape()[view.rank() - 1], 0,
             view.strides()[view.rank() - 1]) {
    const BatchOffsets rows(view.shape(), view.strides(), 1);
    count = rows.count();
    stride = rows.stride().value_or(0);
    if (rows.stride()) return;
    uneven_ = std::make_shared<Layout>(Layout{leading_dims(view.shape(), 1), view.strides()});
  }

  /// Whether `stride` leads from every row to the next.
  [[nodiscard]] bool is_even() const { return uneven_ == nullptr; }

  T* operator[](int64_t row) const {
    return data + (is_even() ? row * stride : offset_of(row, uneven_->shape, uneven_->strides));
  }
  T& operator()(int64_t row, int64_t column) const { return (*this)[row][column * step]; }

  /// For even rows alone.
  [[nodiscard]] Rows transposed() const { return {data, width, count, step, stride}; }

  T* data;
  int64_t count;
  int64_t width;
  int64_t stride;
  int64_t step;  ///< from a column to the next

 private:
  struct Layout {
    Dims shape;
    Dims strides;
  };

  std::shared_ptr<const Layout> uneven_;
};

}  // namespace oarlock
