#include "core/given_outputs.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <utility>
#include <vector>

#include "base/message.h"

namespace oarlock {
namespace {

/// A stride in bytes, with the number of steps taken along it.
using Axis = std::pair<int64_t, int64_t>;

/// Where a view that is not empty lies.
struct Footprint {
  explicit Footprint(const TensorView& view)
      : item(view.dtype().bytes()),
        low(static_cast<int64_t>(reinterpret_cast<intptr_t>(view.handle())) + view.byte_offset()) {
    for (int axis = 0; axis < view.rank(); ++axis) {
      const int64_t steps = view.shape()[axis] - 1;
      const int64_t stride = view.strides()[axis] * item;
      if (steps > 0) axes.emplace_back(std::abs(stride), steps);
      low += std::min<int64_t>(stride * steps, 0);
    }
    std::sort(axes.begin(), axes.end());
  }

  /// The bytes spanned by the axes whose strides are not multiples of `period`; all, if it is 0.
  [[nodiscard]] int64_t reach(int64_t period) const {
    int64_t bytes = item;
    for (const auto& [stride, steps] : axes) {
      if (period == 0 || stride % period != 0) bytes += stride * steps;
    }
    return bytes;
  }

  int64_t item;
  int64_t low;
  std::vector<Axis> axes;
};

// Both tests err on the side of saying yes, for layouts that slicing a buffer never gives.
bool may_overlap_itself(const Footprint& view) {
  int64_t reach = view.item;
  for (const auto& [stride, steps] : view.axes) {
    if (stride < reach) return true;
    reach += stride * steps;
  }
  return false;
}

bool may_overlap(const Footprint& a, const Footprint& b) {
  if (a.low + a.reach(0) <= b.low || b.low + b.reach(0) <= a.low) return false;
  // Slices of one packed buffer, such as dq, dk and dv, take turns within some stride.
  return std::none_of(a.axes.begin(), a.axes.end(), [&](const Axis& axis) {
    const int64_t period = axis.first;
    const int64_t shift = ((b.low - a.low) % period + period) % period;
    return a.reach(period) <= shift && shift + b.reach(period) <= period;
  });
}

}  // namespace

void check_given_outputs(const Operator& op, const Arguments& arguments,
                         std::span<const TensorType> types,
                         std::span<const MutableTensorView> outputs) {
  if (outputs.size() != types.size()) {
    fail<TypeError>(op.name, "has ", types.size(), " outputs, but got ", outputs.size());
  }
  std::vector<std::pair<std::string_view, Footprint>> taken;
  for (size_t index = 0; index < op.inputs.size(); ++index) {
    const auto* input = std::get_if<TensorView>(&arguments.inputs[index]);
    if (input != nullptr && input->size() > 0) taken.emplace_back(op.inputs[index].name, *input);
  }

  const Device device = std::get<TensorView>(arguments.inputs[0]).device();
  for (size_t index = 0; index < outputs.size(); ++index) {
    const std::string& name = op.outputs[index].name;
    const MutableTensorView& output = outputs[index];
    const auto& [dtype, shape] = types[index];
    if (output.device() != device) {
      fail<DeviceError>(op.name, name, " is on ", output.device(), ", but must be on ", device);
    }
    if (output.dtype() != dtype) {
      fail<TypeError>(op.name, name, " is ", output.dtype(), ", but must be ", dtype);
    }
    if (output.shape() != shape)
      fail(op.name, name, " is ", output.shape(), ", but must be ", shape);
    if (output.size() == 0) continue;

    Footprint footprint(output);
    if (may_overlap_itself(footprint)) {
      fail(op.name, name, " has the strides ", output.strides(), ", which make elements overlap");
    }
    for (const auto& [other_name, other] : taken) {
      if (may_overlap(footprint, other)) fail(op.name, name, " shares memory with ", other_name);
    }
    taken.emplace_back(name, std::move(footprint));
  }
}

}  // namespace oarlock
