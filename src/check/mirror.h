// A case's memory on the device under test, byte for byte, so that strides and guards go along.
#pragma once

#include <utility>
#include <vector>

#include "oarlock/operator.h"

namespace oarlock::check {

/// For the CPU, it changes nothing.
class Mirror {
 public:
  explicit Mirror(Device device) : device_(device) {}

  void add(const Tensor& memory);

  /// The same view of the copy. Its memory must have been added.
  [[nodiscard]] MutableTensorView there(const TensorView& view) const;
  [[nodiscard]] Arguments there(Arguments arguments) const;

  /// Overwrites each original with its copy.
  void copy_back() const;

 private:
  Device device_;
  std::vector<std::pair<Tensor, Tensor>> copies_;
};

}  // namespace oarlock::check
