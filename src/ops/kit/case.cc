#include "ops/kit/case.h"

#include <algorithm>
#include <utility>

#include "core/floats.h"
#include "core/layout.h"
#include "core/numbers.h"

namespace oarlock {
namespace {

// More than any vector, and odd, so that no row is aligned by luck.
constexpr int64_t kGuardElements = 67;
constexpr int64_t kGapElements = 3;

Dims stored_shape(Dims shape, Layout layout) {
  if (layout == Layout::kPadded && shape.size() > 0) shape[shape.size() - 1] += kGapElements;
  return shape;
}

Dims strides_of(const Dims& shape, Layout layout) {
  const int last = shape.size() - 1;
  const int swapped = layout == Layout::kTransposed ? last : last - 1;
  const bool swaps =
      swapped > 0 && (layout == Layout::kTransposed || layout == Layout::kInterleaved);
  Dims stored = stored_shape(shape, layout);
  if (swaps) std::swap(stored[swapped], stored[swapped - 1]);
  Dims strides = row_major_strides(stored);
  if (swaps) std::swap(strides[swapped], strides[swapped - 1]);
  for (int axis = 0; layout == Layout::kReversed && axis <= last; ++axis) {
    strides[axis] = -strides[axis];
  }
  if (layout == Layout::kRepeated) strides[0] = 0;
  return strides;
}

int64_t first_element(const Dims& shape, Layout layout) {
  return kGuardElements + (layout == Layout::kReversed ? element_count(shape) - 1 : 0);
}

}  // namespace

GuardedTensor::GuardedTensor(DType dtype, const Dims& shape, Layout layout)
    : memory(dtype, {element_count(stored_shape(shape, layout)) + 2 * kGuardElements}),
      view(memory.handle(), first_element(shape, layout) * dtype.bytes(), Device{}, dtype, shape,
           strides_of(shape, layout)) {
  std::fill_n(memory.bytes(), memory.size() * dtype.bytes(), kGuardByte);
}

MutableTensorView Case::fill(DType dtype, const Dims& shape, Layout layout,
                             const std::function<double(int64_t)>& value) {
  const GuardedTensor tensor(dtype, shape, layout);
  const MutableTensorView reals = as_reals(tensor.view);
  for (int64_t flat = 0, count = reals.size(); flat < count; ++flat) {
    set_value(reals, flat, value(flat));
  }
  memory.push_back(tensor.memory);
  return tensor.view;
}

MutableTensorView as_reals(const MutableTensorView& view) {
  if (!is_complex(view.dtype())) return view;
  Dims strides;
  for (const int64_t stride : view.strides()) {
    strides.push_back(2 * stride);
  }
  const DType part = real_type(view.dtype());
  return {view.handle(), view.byte_offset(),     view.device(),
          part,          view.shape() + Dims{2}, strides + Dims{1}};
}

double value_at(const TensorView& view, int64_t flat) {
  const int64_t at = offset_of(flat, view.shape(), view.strides());
  if (view.dtype() == kInt32) return view.data<int32_t>()[at];
  if (view.dtype() == kInt64) return static_cast<double>(view.data<int64_t>()[at]);
  return read_float(view.bytes() + at * view.dtype().bytes(), view.dtype());
}

void set_value(const MutableTensorView& view, int64_t flat, double value) {
  const int64_t at = offset_of(flat, view.shape(), view.strides());
  if (is_half(view.dtype())) return write_float(view.bytes() + at * 2, view.dtype(), value);
  visit_arithmetic(view.dtype(), [&]<class T>(T) {
    if constexpr (std::is_arithmetic_v<T>) view.data<T>()[at] = static_cast<T>(value);
  });
}

}  // namespace oarlock
