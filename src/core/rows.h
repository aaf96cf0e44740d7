// A tensor of any rank and type, read as a matrix.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/layout.h"
#include "oarlock/tensor.h"

namespace oarlock {

/// The last dimension gives the columns, and all the others count the rows. Strides count elements.
template <class Byte>
class BasicRows {
 public:
  BasicRows(Byte* data, DType dtype, int64_t count, int64_t width, int64_t stride, int64_t step)
      : data(data),
        dtype(dtype),
        count(count),
        width(width),
        stride(stride),
        step(width > 1 ? step : 1) {}

  template <class T>
  BasicRows(T* data, int64_t count, int64_t width, int64_t stride)
      : BasicRows(reinterpret_cast<Byte*>(data), dtype_of<T>(), count, width, stride, 1) {}

  /// The view is on the CPU.
  template <class Void>
  explicit BasicRows(const BasicTensorView<Void>& view)
      : BasicRows(view.bytes(), view.dtype(), 0, view.shape()[view.rank() - 1], 0,
                  view.strides()[view.rank() - 1]) {
    const BatchOffsets rows(view.shape(), view.strides(), 1);
    count = rows.count();
    stride = rows.stride().value_or(0);
    if (rows.stride()) return;
    uneven_ = std::make_shared<Layout>(Layout{leading_dims(view.shape(), 1), view.strides()});
  }

  /// Whether `stride` leads from every row to the next.
  [[nodiscard]] bool is_even() const { return uneven_ == nullptr; }

  [[nodiscard]] Byte* at(int64_t row, int64_t column = 0) const {
    const int64_t first =
        is_even() ? row * stride : offset_of(row, uneven_->shape, uneven_->strides);
    return data + (first + column * step) * dtype.bytes();
  }

  /// For even rows alone.
  [[nodiscard]] BasicRows transposed() const { return {data, dtype, width, count, step, stride}; }

  Byte* data;
  DType dtype;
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

using Rows = BasicRows<const std::byte>;
using MutableRows = BasicRows<std::byte>;

}  // namespace oarlock
