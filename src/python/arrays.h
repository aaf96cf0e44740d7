// Python's arrays as views, and tensors as NumPy arrays, without copies.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "oarlock/tensor.h"

namespace oarlock::python {

namespace nb = nanobind;

using InputArray = nb::ndarray<nb::ro>;
using OutputArray = nb::ndarray<nb::numpy>;
using ReadOnlyArray = nb::ndarray<nb::numpy, nb::ro>;

/// Valid for as long as `array` lives.
TensorView view_of(const InputArray& array);

OutputArray to_numpy(const Tensor& tensor);

/// Elements that start where `tensor` does.
OutputArray to_numpy(const TensorView& elements, const Tensor& tensor);

/// NumPy's array for a tensor on the CPU, and our own for any other.
nb::object to_python(const Tensor& tensor);

/// For DLPack, on any device.
nb::ndarray<nb::array_api> to_exchange(const Tensor& tensor);

/// An array that keeps `owner` alive.
ReadOnlyArray borrow(const TensorView& view, nb::handle owner);

}  // namespace oarlock::python
