#include "oarlock/tensor.h"

#include "base/memory.h"
#include "base/message.h"
#include "core/drivers.h"

namespace oarlock {

Dims::Dims(std::span<const int64_t> values) {
  for (const int64_t value : values) {
    push_back(value);
  }
}

void Dims::push_back(int64_t value) {
  if (size_ == kMaxRank) fail("Dims", "a tensor has at most ", kMaxRank, " dimensions");
  values_[size_++] = value;
}

std::string to_string(const Dims& dims) {
  return concat("[", join(dims, ", "), "]");
}

int64_t element_count(const Dims& shape) {
  // Zeros are kept out of the product, so that strides cannot overflow either.
  int64_t product = 1;
  bool empty = false;
  for (const int64_t size : shape) {
    if (size < 0) throw ValueError(concat("the shape ", shape, " has a negative size"));
    empty = empty || size == 0;
    if (size > 0 && __builtin_mul_overflow(product, size, &product)) {
      throw MemoryError(concat("the shape ", shape, " has more than 2^63 elements"));
    }
  }
  return empty ? 0 : product;
}

Dims row_major_strides(const Dims& shape) {
  element_count(shape);
  Dims strides = shape;
  int64_t stride = 1;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

namespace detail {

void check_view(const void* handle, const Dims& shape, const Dims& strides) {
  if (strides.size() != shape.size()) {
    fail("TensorView", "the strides ", strides, " do not fit the shape ", shape);
  }
  if (element_count(shape) > 0 && handle == nullptr) {
    fail("TensorView", "the data is null, but the shape is ", shape);
  }
}

void check_element_count(size_t count, const Dims& shape) {
  if (static_cast<int64_t>(count) != element_count(shape)) {
    fail("TensorView", "the shape ", shape, " has ", element_count(shape),
         " elements, but the data has ", count);
  }
}

void check_readable_as(DType wanted, DType dtype, Device device) {
  if (dtype != wanted) fail<TypeError>("TensorView", "cannot read ", dtype, " as ", wanted);
  if (!device.is_cpu()) {
    fail<DeviceError>("TensorView", "cannot read memory on ", device, " from the CPU");
  }
}

}  // namespace detail

Tensor::Tensor(DType dtype, const Dims& shape, Device device)
    : Tensor(device.is_cpu() ? allocate_shared(element_count(shape), dtype.bytes())
                             : allocate_on(device, dtype, shape),
             dtype, shape, device) {}

}  // namespace oarlock
