// NumPy's arrays as views, by the buffer protocol, which is the quickest way, and our own arrays.
#pragma once

#include <nanobind/nanobind.h>

#include <forward_list>
#include <optional>

#include "oarlock/any_array.h"

namespace oarlock::python {

/// It keeps the arrays' memory in place, and must be destroyed with the GIL held.
class HeldBuffers {
 public:
  HeldBuffers() = default;
  HeldBuffers(const HeldBuffers&) = delete;
  HeldBuffers& operator=(const HeldBuffers&) = delete;
  ~HeldBuffers();

  /// Nothing, unless `array` holds aligned numbers in the machine's byte order.
  std::optional<Elements> view(nanobind::handle array);

 private:
  std::forward_list<Py_buffer> buffers_;
  std::forward_list<Tensor> tensors_;
};

}  // namespace oarlock::python
