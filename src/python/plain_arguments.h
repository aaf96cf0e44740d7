// Reading the arguments of a call that need no conversion, in a fraction of a microsecond.
#pragma once

#include <nanobind/nanobind.h>

#include "oarlock/operator.h"
#include "python/buffers.h"

namespace oarlock::python {

/// It keeps the arrays' memory in place, and must be destroyed with the GIL held.
class PlainArguments {
 public:
  /// Takes inputs and then attributes. False unless each is None, a float, a string, one of our
  /// own objects, or an aligned `array_type` of numbers in the machine's byte order.
  bool read(const Operator& op, const nanobind::tuple& values, nanobind::handle array_type);

  [[nodiscard]] const Arguments& get() const { return arguments_; }

 private:
  bool read_array(nanobind::handle value);
  bool read_own_object(nanobind::handle value);
  bool read_attribute(nanobind::handle value);

  Arguments arguments_;
  HeldBuffers buffers_;
};

}  // namespace oarlock::python
