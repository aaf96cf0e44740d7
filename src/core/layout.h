// Arithmetic on shapes and strides.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "oarlock/tensor.h"

namespace oarlock {

Dims operator+(Dims first, const Dims& second);

/// All but the last `trailing` dimensions.
inline Dims leading_dims(const Dims& shape, int trailing) {
  return shape.slice(0, shape.size() - trailing);
}

/// The same shape, but for its first size.
inline Dims with_rows(Dims shape, int64_t rows) {
  shape[0] = rows;
  return shape;
}

/// With leading dimensions of 1 up to `rank`.
Dims padded(const Dims& shape, int rank);

/// The shape that both broadcast to by NumPy's rule, if there is one.
std::optional<Dims> broadcast_shapes(const Dims& first, const Dims& second);

/// Strides that read data of this `shape` as if it had `rank` dimensions, repeating it along those
/// that it lacks or has only once.
Dims broadcast_strides(const Dims& shape, const Dims& strides, int rank);

template <class View>
View broadcast_to(const View& view, const Dims& shape) {
  return view.with_layout(shape, broadcast_strides(view.shape(), view.strides(), shape.size()));
}

/// Where element number `flat` of a row-major walk lies. Strides past the shape's are ignored.
int64_t offset_of(int64_t flat, const Dims& shape, const Dims& strides);

/// Where the items of a batch lie, when all but the last `trailing` dimensions count them. The
/// shape and strides must outlive it.
class BatchOffsets {
 public:
  BatchOffsets(const Dims& shape, const Dims& strides, int trailing);

  [[nodiscard]] int64_t count() const { return count_; }
  /// What leads from every item to the next, if anything does.
  [[nodiscard]] std::optional<int64_t> stride() const { return stride_; }
  [[nodiscard]] bool has_stride(int64_t stride) const { return count_ <= 1 || stride_ == stride; }

  int64_t operator[](int64_t item) const { return stride_ ? item * *stride_ : uneven_offset(item); }

 private:
  [[nodiscard]] int64_t uneven_offset(int64_t item) const;

  const Dims& shape_;
  const Dims& strides_;
  int rank_;
  int64_t count_ = 1;
  std::optional<int64_t> stride_ = 0;
};

/// Maps a row-major index into the shape `to` onto one into `from`, which broadcasts to it.
class BroadcastIndex {
 public:
  BroadcastIndex(const Dims& from, const Dims& to)
      : to_(to), strides_(broadcast_strides(from, row_major_strides(from), to.size())) {}

  int64_t operator()(int64_t flat) const { return offset_of(flat, to_, strides_); }

 private:
  Dims to_;
  Dims strides_;
};

/// The index of element number `flat` of a row-major walk.
Dims index_of(int64_t flat, const Dims& shape);

/// Names element number `flat`, such as "columns[1, 17]".
std::string element_name(std::string_view name, int64_t flat, const Dims& shape);

/// Whether some size is 0 or 1, which leaves a stride free to be anything.
inline bool has_single_steps(const Dims& shape) {
  return std::any_of(shape.begin(), shape.end(), [](int64_t size) { return size <= 1; });
}

/// Whether the elements lie side by side, in order. The strides of single steps do not matter.
bool is_row_major(const TensorView& view);

/// Whether both views hold the same element at every index.
bool same_elements(const TensorView& a, const TensorView& b);

/// For memory that is known not to be constant.
inline MutableTensorView as_writable(const TensorView& view) {
  return {const_cast<void*>(view.handle()),
          view.byte_offset(),
          view.device(),
          view.dtype(),
          view.shape(),
          view.strides()};
}

/// Copies between CPU views of one shape and type.
void copy_elements(const TensorView& from, const MutableTensorView& to);

}  // namespace oarlock
