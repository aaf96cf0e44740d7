#include "oarlock/registry.h"

#include <algorithm>
#include <utility>

#include "base/float_modes.h"
#include "base/message.h"
#include "base/parallel.h"
#include "core/contract.h"
#include "core/drivers.h"
#include "core/given_outputs.h"

namespace oarlock {
namespace {

template <class Named>
const Named& find_by_name(const std::vector<Named>& all, std::string_view what,
                          std::string_view name) {
  for (const Named& candidate : all) {
    if (candidate.name == name) return candidate;
  }
  fail("oarlock", "there is no ", what, " '", name, "', only ",
       join(all, ", ", [](const Named& candidate) { return candidate.name; }));
}

/// `subject` names the input that is on the device.
template <class Subject>
const Kernel& choose_kernel(const std::vector<Backend>& backends, const Operator& op, Device device,
                            DType dtype, Subject subject) {
  const auto kernel_of = [&](const Backend& backend) -> const Kernel* {
    for (const Kernel& kernel : backend.kernels) {
      if (kernel.dtype == dtype && kernel.op == op.name) return &kernel;
    }
    return nullptr;
  };
  for (const Backend& backend : backends) {
    if (backend.device != device.kind) continue;
    if (const Kernel* kernel = kernel_of(backend)) return *kernel;
  }
  std::vector<std::string> others;
  for (const Backend& backend : backends) {
    std::string name = kind_name(backend.device);
    if (kernel_of(backend) != nullptr && std::count(others.begin(), others.end(), name) == 0) {
      others.push_back(std::move(name));
    }
  }
  fail<DeviceError>(op.name, subject(), " is on ", device, ", which lacks this operator for ",
                    dtype, others.empty() ? "" : concat("; it runs on ", join(others, " and ")));
}

const Kernel& choose_kernel(const std::vector<Backend>& backends, const Operator& op,
                            const CheckedCall& call) {
  return choose_kernel(backends, op, call.device(), call.dtype(),
                       [&] { return call.placed_input(); });
}

bool has_contiguous_rows(const MutableTensorView& view) {
  const int last = view.rank() - 1;
  return last < 0 || view.shape()[last] <= 1 || view.strides()[last] == 1;
}

std::vector<Tensor> tensors_from(const Operator& op, const std::vector<AnyArray>& arrays) {
  std::vector<Tensor> tensors;
  for (const AnyArray& array : arrays) {
    if (array.is_sparse()) {
      fail<TypeError>(op.name, op.outputs[tensors.size()].name,
                      " is sparse, which Registry::call cannot return, but evaluate can");
    }
    const Tensor* owner = array.values().owner();
    const bool is_remote = owner != nullptr && !owner->device().is_cpu();
    tensors.push_back(is_remote ? *owner : array.to_dense());
  }
  return tensors;
}

}  // namespace

Registry::Registry(std::vector<Operator> operators, std::vector<Backend> backends)
    : operators_(std::move(operators)), backends_(std::move(backends)) {}

const Operator& Registry::find(std::string_view name) const {
  return find_by_name(operators_, "operator", name);
}

Registry Registry::only(std::string_view backend) const {
  return {operators_, {find_by_name(backends_, "back end", backend)}};
}

std::vector<Tensor> Registry::call(std::string_view name, const Arguments& arguments) const {
  const StandardFloatModes modes;
  const Operator& op = find(name);
  if (op.rule != nullptr) return tensors_from(op, evaluate(name, arguments));
  if (const auto whole = completed(op, arguments)) return call(name, *whole);
  const CheckedCall checked(op, arguments);
  const Kernel& kernel = choose_kernel(backends_, op, checked);
  return allocating_for(op.name, [&] {
    std::vector<Tensor> outputs;
    outputs.reserve(checked.output_types().size());
    for (const TensorType& type : checked.output_types()) {
      outputs.emplace_back(type.dtype, type.is_open ? Dims{0} : type.shape, checked.device());
    }
    KernelCall call = checked.for_kernel({outputs.begin(), outputs.end()});
    OpenOutputs open{checked.output_types(), outputs};
    call.open = &open;
    kernel.run(call);
    stop_if_interrupted();  // A library's kernel may have ignored it, and its unfinished tasks.
    return outputs;
  });
}

void Registry::call(std::string_view name, const Arguments& arguments,
                    std::span<const MutableTensorView> outputs) const {
  const StandardFloatModes modes;
  const Operator& op = find(name);
  if (op.rule != nullptr) {
    check_output_count(op, op.outputs.size(), outputs.size());
    evaluate(name, arguments, std::vector<AnyArray>(outputs.begin(), outputs.end()));
    return;
  }
  if (const auto whole = completed(op, arguments)) return call(name, *whole, outputs);
  const CheckedCall checked(op, arguments);
  const Kernel& kernel = choose_kernel(backends_, op, checked);
  check_given_outputs(op, arguments, checked, outputs);
  if (std::all_of(outputs.begin(), outputs.end(), has_contiguous_rows)) {
    return allocating_for(op.name, [&] {
      kernel.run(checked.for_kernel({outputs.begin(), outputs.end()}));
    });
  }
  const std::vector<Tensor> results = call(name, arguments);
  for (size_t index = 0; index < results.size(); ++index) {
    copy_within_device(results[index], outputs[index]);
  }
}

std::vector<AnyArray> Registry::evaluate(std::string_view name, const Arguments& arguments,
                                         std::span<const AnyArray> outputs) const {
  const StandardFloatModes modes;
  const Operator& op = find(name);
  if (op.rule == nullptr) {
    fail<TypeError>(op.name, "takes only dense tensors, so it runs by Registry::call");
  }
  RuledCall checked(op, arguments);
  const Kernel& kernel = choose_kernel(backends_, op, checked.device, checked.types.dtype,
                                       [&] { return op.inputs[checked.placed].name; });
  if (!outputs.empty()) check_given_arrays(op, checked, outputs);
  RuledOutputs ruled{std::move(checked.types), {outputs.begin(), outputs.end()}};
  allocating_for(op.name, [&] {
    kernel.run({.arguments = std::move(checked.arguments),
                .outputs = {},
                .ruled = &ruled,
                .op = &op,
                .device = checked.device});
  });
  return std::move(ruled.arrays);
}

}  // namespace oarlock
