#include "core/layout.h"

#include <algorithm>
#include <cstring>

#include "base/message.h"

namespace oarlock {
namespace {

int64_t offset_within(int64_t flat, const Dims& shape, const Dims& strides, int rank) {
  int64_t offset = 0;
  for (int axis = rank - 1; axis > 0; --axis) {
    offset += flat % shape[axis] * strides[axis];
    flat /= shape[axis];
  }
  return rank > 0 ? offset + flat * strides[0] : 0;
}

}  // namespace

Dims operator+(Dims first, const Dims& second) {
  for (const int64_t value : second) {
    first.push_back(value);
  }
  return first;
}

Dims padded(const Dims& shape, int rank) {
  Dims ones;
  while (ones.size() + shape.size() < rank) {
    ones.push_back(1);
  }
  return ones + shape;
}

std::optional<Dims> broadcast_shapes(const Dims& first, const Dims& second) {
  if (first.size() < second.size()) return broadcast_shapes(second, first);
  Dims shape = first;
  for (int axis = 0; axis < second.size(); ++axis) {
    int64_t& size = shape[first.size() - second.size() + axis];
    if (size == 1) size = second[axis];
    if (second[axis] != 1 && second[axis] != size) return std::nullopt;
  }
  return shape;
}

Dims broadcast_strides(const Dims& shape, const Dims& strides, int rank) {
  Dims result;
  for (int axis = shape.size() - rank; axis < shape.size(); ++axis) {
    result.push_back(axis < 0 || shape[axis] == 1 ? 0 : strides[axis]);
  }
  return result;
}

int64_t offset_of(int64_t flat, const Dims& shape, const Dims& strides) {
  return offset_within(flat, shape, strides, shape.size());
}

BatchOffsets::BatchOffsets(const Dims& shape, const Dims& strides, int trailing)
    : shape_(shape), strides_(strides), rank_(shape.size() - trailing) {
  for (int axis = rank_ - 1; axis >= 0; --axis) {
    if (shape[axis] == 1) continue;
    if (count_ == 1) stride_ = strides[axis];
    if (stride_ && strides[axis] != *stride_ * count_) stride_.reset();
    count_ *= shape[axis];
  }
  if (count_ == 0) stride_ = 0;
}

int64_t BatchOffsets::uneven_offset(int64_t item) const {
  return offset_within(item, shape_, strides_, rank_);
}

Dims index_of(int64_t flat, const Dims& shape) {
  Dims index = shape;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    index[axis] = flat % shape[axis];
    flat /= shape[axis];
  }
  return index;
}

std::string element_name(std::string_view name, int64_t flat, const Dims& shape) {
  return concat(name, index_of(flat, shape));
}

bool is_row_major(const TensorView& view) {
  const BatchOffsets elements(view.shape(), view.strides(), 0);
  return elements.has_stride(1);
}

bool same_elements(const TensorView& a, const TensorView& b) {
  return a.bytes() == b.bytes() && a.dtype() == b.dtype() && a.shape() == b.shape() &&
         broadcast_strides(a.shape(), a.strides(), a.rank()) ==
             broadcast_strides(b.shape(), b.strides(), b.rank());
}

void copy_elements(const TensorView& from, const MutableTensorView& to) {
  const int64_t size = from.size();
  const int64_t bytes = from.dtype().bytes();
  for (int64_t flat = 0; flat < size; ++flat) {
    std::memcpy(to.bytes() + bytes * offset_of(flat, to.shape(), to.strides()),
                from.bytes() + bytes * offset_of(flat, from.shape(), from.strides()), bytes);
  }
}

}  // namespace oarlock
