#include "core/given_outputs.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <utility>
#include <vector>

#include "base/message.h"
#include "core/drivers.h"
#include "core/layout.h"
#include "core/sparse/checks.h"

namespace oarlock {
namespace {

/// A stride in bytes, with the number of steps taken along it.
using Axis = std::pair<int64_t, int64_t>;

/// Where a view that is not empty lies.
struct Footprint {
  explicit Footprint(const TensorView& view) : item(view.dtype().bytes()), low(view.byte_offset()) {
    if (handles_are_addresses(view.device())) {
      low += reinterpret_cast<intptr_t>(view.handle());
    } else {
      buffer = view.handle();
    }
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
  const void* buffer = nullptr;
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
  if (a.buffer != b.buffer) return false;
  if (a.low + a.reach(0) <= b.low || b.low + b.reach(0) <= a.low) return false;
  // Slices of one packed buffer, such as dq, dk and dv, take turns within some stride.
  return std::none_of(a.axes.begin(), a.axes.end(), [&](const Axis& axis) {
    const int64_t period = axis.first;
    const int64_t shift = ((b.low - a.low) % period + period) % period;
    return a.reach(period) <= shift && shift + b.reach(period) <= period;
  });
}

void check_type(const Operator& op, std::string_view name, const TensorView& values,
                const Dims& shape, const TensorType& wanted, Device device) {
  if (values.device() != device) {
    fail<DeviceError>(op.name, name, " is on ", values.device(), ", but must be on ", device);
  }
  if (values.dtype() != wanted.dtype) {
    fail<TypeError>(op.name, name, " is ", values.dtype(), ", but must be ", wanted.dtype);
  }
  if (shape != wanted.shape) fail(op.name, name, " is ", shape, ", but must be ", wanted.shape);
  if (values.size() > 0 && may_overlap_itself(Footprint(values))) {
    fail(op.name, name, " has the strides ", values.strides(), ", which make elements overlap");
  }
}

bool share_memory(const TensorView& a, const TensorView& b) {
  return a.size() > 0 && b.size() > 0 && a.device() == b.device() &&
         may_overlap(Footprint(a), Footprint(b));
}

}  // namespace

void check_output_count(const Operator& op, size_t wanted, size_t count) {
  if (count != wanted) fail<TypeError>(op.name, "has ", wanted, " outputs, but got ", count);
}

void check_given_arrays(const Operator& op, const RuledCall& call,
                        std::span<const AnyArray> outputs) {
  check_output_count(op, op.outputs.size(), outputs.size());
  if (outputs.size() > 1) fail<TypeError>(op.name, "allocates its outputs, and cannot take them");
  const AnyArray& output = outputs[0];
  const std::string& name = op.outputs[0].name;
  const TensorType& wanted = call.types.outputs[0];
  sparse::check_parts({op.name, name}, output);
  if (output.is_number() || output.storage() != wanted.storage) {
    fail<TypeError>(op.name, name, " is ",
                    output.is_number() ? "a number" : sparse::storage_name(output.storage()),
                    ", but must be a ", sparse::storage_name(wanted.storage),
                    " array, as the result is");
  }
  const Elements& values = output.values();
  check_type(op, name, values, output.shape(), wanted, call.device);
  if (!values.is_writable()) fail(op.name, name, " is read-only, but must be writable");

  const auto overlaps_indices = [&](const AnyArray& array) {
    return share_memory(values, array.offsets()) || share_memory(values, array.indices());
  };
  if (overlaps_indices(output)) fail(op.name, name, "'s values share memory with its indices");
  for (size_t place = 0; place < op.inputs.size(); ++place) {
    const AnyArray& input = array_of(call.arguments.inputs[place]);
    const bool is_output = input.storage() == output.storage() && input.shape() == output.shape() &&
                           same_elements(input.values(), values);
    if (overlaps_indices(input) || (!is_output && share_memory(values, input.values()))) {
      const std::string& other = op.inputs[place].name;
      fail(op.name, name, " shares memory with ", other, ", but must be ", other,
           " itself or lie apart from it");
    }
  }
}

void check_given_outputs(const Operator& op, const Arguments& arguments, const CheckedCall& call,
                         std::span<const MutableTensorView> outputs) {
  const std::vector<TensorType>& types = call.output_types();
  check_output_count(op, types.size(), outputs.size());
  std::vector<std::pair<std::string_view, Footprint>> taken;
  for (size_t index = 0; index < op.inputs.size(); ++index) {
    for (const TensorView& input : tensors_of(arguments.inputs[index])) {
      if (input.size() > 0) taken.emplace_back(op.inputs[index].name, input);
    }
  }

  size_t index = 0;
  for (const Operand& operand : op.outputs) {
    const std::string& name = operand.name;
    for (const size_t end = index + tensor_count(op, arguments, operand); index < end; ++index) {
      if (types[index].is_open) {
        fail<TypeError>(op.name, name, "'s shape depends on the data, so it cannot be given");
      }
      const MutableTensorView& output = outputs[index];
      check_type(op, name, output, output.shape(), types[index], call.device());
      if (output.size() == 0) continue;

      Footprint footprint(output);
      for (const auto& [other_name, other] : taken) {
        if (may_overlap(footprint, other)) fail(op.name, name, " shares memory with ", other_name);
      }
      taken.emplace_back(name, std::move(footprint));
    }
  }
}

}  // namespace oarlock
