#include "check/mirror.h"

#include "core/layout.h"
#include "oarlock/device.h"

namespace oarlock::check {

void Mirror::add(const Tensor& memory) {
  if (!device_.is_cpu()) copies_.emplace_back(memory, to_device(memory, device_));
}

MutableTensorView Mirror::there(const TensorView& view) const {
  void* handle = const_cast<void*>(view.handle());
  for (const auto& [original, copy] : copies_) {
    if (original.handle() == view.handle()) handle = copy.handle();
  }
  return {handle, view.byte_offset(), device_, view.dtype(), view.shape(), view.strides()};
}

Arguments Mirror::there(Arguments arguments) const {
  const auto part = [this](const TensorView& view) -> TensorView { return there(view); };
  for (Input& input : arguments.inputs) {
    auto* array = std::get_if<AnyArray>(&input);
    if (array == nullptr) continue;
    *array = array->is_sparse()
                 ? AnyArray(array->storage(), part(array->offsets()), part(array->indices()),
                            part(array->values()), array->shape())
                 : AnyArray(part(array->values()));
  }
  return arguments;
}

void Mirror::copy_back() const {
  for (const auto& [original, copy] : copies_) {
    copy_elements(to_device(copy, {}), original);
  }
}

}  // namespace oarlock::check
