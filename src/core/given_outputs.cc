#include "core/given_outputs.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <utility>
#include <vector>

#include "base/message.h"
#include "core/drivers.h"
#include "core/layout.h"
#include "core/numbers.h"
#include "core/sparse/formats.h"
#include "oarlock/device.h"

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

bool share_memory(const TensorView& a, const TensorView& b) {
  return a.size() > 0 && b.size() > 0 && a.device() == b.device() &&
         may_overlap(Footprint(a), Footprint(b));
}

void check_fit(const Call& call, const Result& result) {
  const std::string& who = call.op.name;
  const std::string& name = result.operand->name;
  const AnyArray& output = *result.given;
  const TensorType& wanted = result.type;
  if (wanted.is_open) {
    fail<TypeError>(who, name, "'s shape depends on the data, so it cannot be given");
  }
  if (output.is_sparse()) sparse::check_parts({who, name}, output);
  if (output.is_number() || output.storage() != wanted.storage) {
    fail<TypeError>(
        who, name, " is ", output.is_number() ? "a number" : sparse::storage_name(output.storage()),
        ", but must be a ", sparse::storage_name(wanted.storage), " array, as the result is");
  }
  const Elements& values = output.values();
  if (values.device() != call.device) {
    fail<DeviceError>(who, name, " is on ", values.device(), ", but must be on ", call.device);
  }
  if (values.dtype() != wanted.dtype) {
    fail<TypeError>(who, name, " is ", values.dtype(), ", but must be ", wanted.dtype);
  }
  if (output.shape() != wanted.shape) {
    fail(who, name, " is ", output.shape(), ", but must be ", wanted.shape);
  }
  if (values.size() > 0 && may_overlap_itself(Footprint(values))) {
    fail(who, name, " has the strides ", values.strides(), ", which make elements overlap");
  }
  if (!values.is_writable()) fail(who, name, " is read-only, but must be writable");
}

void check_apart(const Call& call, const Result& result) {
  const std::string& name = result.operand->name;
  const AnyArray& output = *result.given;
  const bool in_place = result.operand->is(trait::kInPlace);
  const auto overlaps_indices = [&](const AnyArray& array) {
    return share_memory(output.values(), array.offsets()) ||
           share_memory(output.values(), array.indices());
  };
  const auto keep_from = [&](const AnyArray& array, const std::string& other, bool may_be) {
    const bool is_same = may_be && array.storage() == output.storage() &&
                         array.shape() == output.shape() &&
                         same_elements(array.values(), output.values());
    if (overlaps_indices(array) || (!is_same && share_memory(output.values(), array.values()))) {
      fail(call.op.name, name, " shares memory with ", other,
           may_be ? concat(", but must be ", other, " itself or lie apart from it") : "");
    }
  };
  if (overlaps_indices(output)) fail(call.op.name, name, "'s values share memory with its indices");
  for_each_given(call.arguments.inputs, [&](Given given) {
    const Input& input = call.arguments.inputs[given.place];
    const std::string& other = call.op.inputs[given.place].name;
    if (const auto* array = std::get_if<AnyArray>(&input)) keep_from(*array, other, in_place);
    if (given.item >= 0)
      keep_from(std::get<TensorList>(input).tensors[given.item], other, in_place);
  });
  for (const Result& earlier : std::span(call.results.data(), &result)) {
    if (earlier.given != nullptr) keep_from(*earlier.given, earlier.operand->name, false);
  }
}

/// The indices on the CPU, with one zero standing for all the values.
AnyArray pattern_on_cpu(const AnyArray& array) {
  return {array.storage(), to_device(array.offsets(), {}), to_device(array.indices(), {}),
          broadcast_to(Elements(zeros(kFloat32, {})), array.values().shape()), array.shape()};
}

}  // namespace

void check_output_count(std::string_view who, size_t wanted, size_t count) {
  if (count != wanted) fail<TypeError>(who, "has ", wanted, " outputs, but got ", count);
}

void take_given_outputs(Call& call, std::span<const AnyArray> outputs) {
  check_output_count(call.op.name, std::ranges::count(call.results, true, &Result::is_wanted),
                     outputs.size());
  for (const AnyArray* next = outputs.data(); Result & result : call.results) {
    if (!result.is_wanted) continue;
    result.given = next++;
    check_fit(call, result);
    check_apart(call, result);
  }
}

void deliver(std::string_view who, Result& result) {
  const AnyArray& given = *result.given;
  const AnyArray& made = *result.array;
  if (made.values().handle() != given.values().handle() ||
      !same_elements(made.values(), given.values())) {
    if (given.is_sparse() &&
        !sparse::same_pattern(checked_out(who, pattern_on_cpu(given)), pattern_on_cpu(made))) {
      refuse_pattern_of_out(who);
    }
    copy_within_device(made.values(), as_writable(given.values()));
  }
  result.array = given;
}

AnyArray checked_out(std::string_view who, const AnyArray& out) {
  bool is_in_order = false;
  AnyArray plain = sparse::checked({who, "out"}, out, &is_in_order);
  if (!is_in_order) {
    fail(who, "out has indices that are unsorted or repeated, but must have them in order");
  }
  return plain;
}

void refuse_pattern_of_out(std::string_view who) {
  fail(who, "out stores other entries than the result has, but must have the result's pattern");
}

}  // namespace oarlock
