#include "python/arrays.h"

#include <algorithm>
#include <array>

namespace oarlock::python {
namespace {

template <class Array, class View>
Array wrap(const View& view, nb::handle owner) {
  std::array<size_t, kMaxRank> shape{};
  std::copy(view.shape().begin(), view.shape().end(), shape.begin());
  const nb::dlpack::dtype dtype{static_cast<uint8_t>(view.dtype().kind), view.dtype().bits, 1};
  return Array(view.bytes(), view.rank(), shape.data(), owner, view.strides().begin(), dtype,
               static_cast<int>(view.device().kind), view.device().index);
}

nb::capsule keep_alive(const Tensor& tensor) {
  return {new Tensor(tensor), [](void* kept) noexcept { delete static_cast<Tensor*>(kept); }};
}

}  // namespace

TensorView view_of(const InputArray& array) {
  return {array.data(),
          0,
          Device{static_cast<Device::Kind>(array.device_type()), array.device_id()},
          DType{static_cast<DType::Kind>(array.dtype().code), array.dtype().bits},
          Dims(std::span(array.shape_ptr(), array.ndim())),
          Dims(std::span(array.stride_ptr(), array.ndim()))};
}

OutputArray to_numpy(const Tensor& tensor) {
  return to_numpy(tensor, tensor);
}

OutputArray to_numpy(const TensorView& elements, const Tensor& tensor) {
  return wrap<OutputArray>(tensor.with_layout(elements.shape(), elements.strides()),
                           keep_alive(tensor));
}

nb::object to_python(const Tensor& tensor) {
  return tensor.device().is_cpu() ? nb::cast(to_numpy(tensor))
                                  : nb::cast(tensor, nb::rv_policy::copy);
}

nb::ndarray<nb::array_api> to_exchange(const Tensor& tensor) {
  return wrap<nb::ndarray<nb::array_api>>(tensor, keep_alive(tensor));
}

ReadOnlyArray borrow(const TensorView& view, nb::handle owner) {
  return wrap<ReadOnlyArray>(view, owner);
}

}  // namespace oarlock::python
