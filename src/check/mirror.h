// A case's memory on the device under test, byte for byte, so that strides and guards go along.
#pragma once

#include <utility>
#include <vector>

#include "core/layout.h"
#include "core/sparse/formats.h"
#include "oarlock/device.h"
#include "oarlock/operator.h"

namespace oarlock::check {

/// For the CPU, it changes nothing.
class Mirror {
 public:
  explicit Mirror(Device device) : device_(device) {}

  void add(const Tensor& memory) {
    if (!device_.is_cpu()) copies_.emplace_back(memory, to_device(memory, device_));
  }

  /// The same view of the copy. Its memory must have been added.
  [[nodiscard]] MutableTensorView there(const TensorView& view) const {
    void* handle = const_cast<void*>(view.handle());
    for (const auto& [original, copy] : copies_) {
      if (original.handle() == view.handle()) handle = copy.handle();
    }
    return {handle, view.byte_offset(), device_, view.dtype(), view.shape(), view.strides()};
  }

  [[nodiscard]] Arguments there(Arguments arguments) const {
    const auto part = [this](const TensorView& view) -> TensorView { return there(view); };
    for (Input& input : arguments.inputs) {
      auto* array = std::get_if<AnyArray>(&input);
      if (array != nullptr) *array = sparse::with_parts(*array, part, part(array->values()));
    }
    return arguments;
  }

  /// Overwrites each original with its copy.
  void copy_back() const {
    for (const auto& [original, copy] : copies_) {
      copy_elements(to_device(copy, {}), original);
    }
  }

 private:
  Device device_;
  std::vector<std::pair<Tensor, Tensor>> copies_;
};

}  // namespace oarlock::check
