#include "oarlock/check.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "base/message.h"
#include "check/case.h"
#include "check/expectation.h"
#include "check/mirror.h"
#include "core/layout.h"
#include "core/numbers.h"
#include "core/sparse/formats.h"
#include "oarlock/device.h"
#include "oarlock/registry.h"
#include "ops/attention/definition.h"
#include "ops/elementwise/definition.h"
#include "ops/inverse/definition.h"
#include "ops/linear/definition.h"

namespace oarlock {
namespace check {
namespace {

// In the units of CheckResult::worst_error: a few for each product, and a few for each sum over it.
constexpr double kTolerance = 16;

CaseTable* table_of(std::string_view op) {
  if (op == attention::kForward) return attention_cases;
  if (op == attention::kBackward) return attention_backward_cases;
  if (op == layer::kForward) return linear_cases;
  if (op == layer::kBackward) return linear_backward_cases;
  if (op == inversion::kForward) return inverse_cases;
  if (op == inversion::kWithVerdicts) return inverse_ex_cases;
  if (op == inversion::kBackward) return inverse_backward_cases;
  const auto is_among = [op](const auto& names) { return std::ranges::count(names, op) > 0; };
  if (is_among(elementwise::kForward)) return elementwise_cases;
  if (is_among(elementwise::kBackward)) return elementwise_backward_cases;
  fail("check_backends", "the operator ", op, " has no table of cases");
}

/// A kernel under test, alone in a registry.
struct Candidate {
  Registry registry;
  Device device;
  CheckResult result;
};

using Bytes = std::vector<std::byte>;

Bytes bytes_of(const std::vector<Tensor>& tensors) {
  Bytes bytes;
  for (const Tensor& tensor : tensors) {
    bytes.insert(bytes.end(), tensor.bytes(),
                 tensor.bytes() + tensor.size() * tensor.dtype().bytes());
  }
  return bytes;
}

/// Destroys the output's elements.
bool guards_are_intact(const GuardedTensor& output) {
  const int64_t bytes = output.view.dtype().bytes();
  for (int64_t flat = 0, count = output.view.size(); flat < count; ++flat) {
    const int64_t at = offset_of(flat, output.view.shape(), output.view.strides());
    std::fill_n(output.view.bytes() + at * bytes, bytes, kGuardByte);
  }
  const Bytes all = bytes_of({output.memory});
  return std::all_of(all.begin(), all.end(), [](std::byte byte) { return byte == kGuardByte; });
}

// Each of the next four says what went wrong, or nothing.

std::string compare(CheckResult& result, const Case& given, const std::string& name,
                    const MutableTensorView& output, Expectation& expectation, size_t index) {
  const TensorView got = as_reals(output);
  const TensorView wanted = expectation.reals(index);
  const auto [error, flat] = expectation.worst_in(index, got);
  result.worst_error = std::max(result.worst_error, error / given.condition);
  if (error <= (given.exact ? 0 : kTolerance * given.condition)) return {};
  return concat(element_name(name, flat, got.shape()), " is ", get(got, flat), ", but should be ",
                get(wanted, flat), " (an error of ", error, ")");
}

std::string run_into_given(Candidate& candidate, const Operator& op, const Case& given,
                           Mirror& mirror, Expectation& expectation, Layout layout) {
  const std::vector<AnyArray>& expected = expectation.outputs();
  std::vector<GuardedTensor> outputs;
  std::vector<MutableTensorView> views;
  views.reserve(expected.size());
  const std::vector<TensorType> types = infer_outputs(op, given.arguments);
  for (const AnyArray& model : expected) {
    const GuardedTensor& output =
        outputs.emplace_back(types[outputs.size()].dtype, model.values().shape(), layout);
    mirror.add(output.memory);
    views.push_back(mirror.there(output.view));
  }
  const Arguments arguments = mirror.there(given.arguments);
  if (expected[0].is_sparse()) {
    const AnyArray pattern = parts_to_device(expected[0], candidate.device);
    candidate.registry.evaluate(op.name, arguments,
                                std::array{sparse::with_values(pattern, views[0])});
  } else {
    candidate.registry.call(op.name, arguments, views);
  }
  mirror.copy_back();
  for (size_t index = 0; index < outputs.size(); ++index) {
    const std::string& name = op.outputs[index].name;
    std::string fault =
        compare(candidate.result, given, name, outputs[index].view, expectation, index);
    if (!fault.empty()) return fault;
    if (!guards_are_intact(outputs[index])) return concat("memory beside ", name, " was written");
  }
  return {};
}

std::string run_into_new(Candidate& candidate, const Operator& op, const Case& given,
                         const Mirror& mirror, Expectation& expectation) {
  const std::vector<AnyArray>& expected = expectation.outputs();
  const std::vector<AnyArray> outputs =
      candidate.registry.evaluate(op.name, mirror.there(given.arguments));
  for (size_t index = 0; index < expected.size(); ++index) {
    const std::string& name = op.outputs[index].name;
    const AnyArray got = parts_to_device(outputs.at(index), {});
    const AnyArray& wanted = expected[index];
    if (got.storage() != wanted.storage() || got.shape() != wanted.shape() ||
        got.dtype() != wanted.dtype() || got.values().shape() != wanted.values().shape() ||
        (got.is_sparse() && !sparse::same_pattern(got, wanted))) {
      return concat(name, " has another storage, shape, type or pattern than it should");
    }
    std::string fault = compare(candidate.result, given, name, converted(got.values(), got.dtype()),
                                expectation, index);
    if (!fault.empty()) return fault;
  }
  return {};
}

std::string run_case(Candidate& candidate, const Operator& op, const Case& given,
                     Expectation& expectation, Layout layout) {
  const Bytes inputs = bytes_of(given.memory);
  std::string fault;
  try {
    Mirror mirror(candidate.device);
    for (const Tensor& memory : given.memory) {
      mirror.add(memory);
    }
    if (op.rule != nullptr) fault = run_into_new(candidate, op, given, mirror, expectation);
    if (fault.empty() && (op.rule == nullptr || expectation.outputs().size() == 1)) {
      fault = run_into_given(candidate, op, given, mirror, expectation, layout);
    }
    mirror.copy_back();
  } catch (const Error& error) {
    return error.what();
  }
  return bytes_of(given.memory) != inputs ? "an input was changed" : fault;
}

void check_kernels(const Operator& op, DType dtype, const std::vector<Backend>& backends,
                   int32_t index, std::vector<CheckResult>& results) {
  std::vector<Candidate> candidates;
  for (const Backend& backend : backends) {
    const auto serves = [&](const Kernel& kernel) {
      return kernel.op == op.name && kernel.dtype == dtype;
    };
    if (std::none_of(backend.kernels.begin(), backend.kernels.end(), serves)) continue;
    candidates.push_back({Registry({op}, {backend}),
                          {backend.device, index},
                          {op.name, dtype, backend.name, 0, 0, {}}});
  }
  if (candidates.empty()) return;

  const Registry reference = registry().only("reference");
  table_of(op.name)(dtype, [&](const Case& given) {
    Expectation expectation(reference, op, given, dtype);
    for (Candidate& candidate : candidates) {
      CheckResult& result = candidate.result;
      if (!result.failure.empty()) continue;
      // With rows that are not contiguous, the kernel would be given other memory to write.
      const Layout layout = result.cases++ % 3 == 0 ? Layout::kRowMajor : Layout::kPadded;
      const std::string fault = run_case(candidate, op, given, expectation, layout);
      if (!fault.empty()) result.failure = concat(given.name, ": ", fault);
    }
  });
  for (const Candidate& candidate : candidates) {
    results.push_back(candidate.result);
  }
}

}  // namespace
}  // namespace check

std::vector<CheckResult> check_backends(const std::vector<Backend>& backends, int32_t index) {
  std::vector<CheckResult> results;
  for (const Operator& op : registry().operators()) {
    for (const DType dtype : op.dtypes) {
      check::check_kernels(op, dtype, backends, index, results);
    }
  }
  return results;
}

}  // namespace oarlock
