#include "oarlock/check.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "base/message.h"
#include "check/expectation.h"
#include "check/mirror.h"
#include "core/call.h"
#include "core/layout.h"
#include "core/numbers.h"
#include "core/sparse/formats.h"
#include "oarlock/device.h"
#include "oarlock/registry.h"
#include "ops/kit/case.h"

namespace oarlock {
namespace check {
namespace {

// In the units of CheckResult::worst_error: a few for each product, and a few for each sum over it.
constexpr double kTolerance = 16;

/// A kernel under test, alone in a registry.
struct Candidate {
  Registry registry;
  Device device;
  CheckResult result;
  /// How many times so far it could have skipped an output.
  int chances = 0;

  [[nodiscard]] const Kernel& kernel() const { return registry.backends()[0].kernels[0]; }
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
  const TensorView first_guard = output.memory.with_layout({}, {});
  copy_elements(broadcast_to(first_guard, output.view.shape()), output.view);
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
  return concat(element_name(name, flat, got.shape()), " is ", value_at(got, flat),
                ", but should be ", value_at(wanted, flat), " (an error of ", error, ")");
}

std::string run_into_given(Candidate& candidate, const Call& call, const Case& given,
                           Mirror& mirror, Expectation& expectation, Layout layout) {
  std::vector<GuardedTensor> outputs;
  std::vector<AnyArray> arrays;
  for (const AnyArray& model : expectation.outputs()) {
    const DType dtype = call.results[outputs.size()].type.dtype;
    const GuardedTensor& output = outputs.emplace_back(dtype, model.values().shape(), layout);
    mirror.add(output.memory);
    const AnyArray pattern = model.is_sparse() ? parts_to_device(model, candidate.device) : model;
    arrays.push_back(sparse::with_values(pattern, mirror.there(output.view)));
  }
  candidate.registry.evaluate(call.op.name, mirror.there(given.request.arguments), arrays);
  mirror.copy_back();
  for (size_t index = 0; index < outputs.size(); ++index) {
    const std::string& name = call.results[index].operand->name;
    std::string fault =
        compare(candidate.result, given, name, outputs[index].view, expectation, index);
    if (!fault.empty()) return fault;
    if (!guards_are_intact(outputs[index])) return concat("memory beside ", name, " was written");
  }
  return {};
}

std::string run_into_new(Candidate& candidate, const Call& call, const Case& given,
                         const Mirror& mirror, Expectation& expectation,
                         const std::string& unwanted = {}) {
  Arguments arguments = mirror.there(given.request.arguments);
  if (!unwanted.empty()) arguments.unwanted = {unwanted};
  const std::vector<AnyArray> outputs = candidate.registry.evaluate(call.op.name, arguments);
  for (size_t index = 0, next = 0; index < call.results.size(); ++index) {
    if (call.results[index].operand->name == unwanted) continue;
    const std::string name = concat(unwanted.empty() ? "" : concat("without ", unwanted, ", "),
                                    call.results[index].operand->name);
    const AnyArray got = parts_to_device(outputs.at(next++), {});
    const AnyArray& wanted = expectation.outputs()[index];
    if (got.storage() != wanted.storage() || got.shape() != wanted.shape() ||
        got.dtype() != call.results[index].type.dtype ||
        got.values().shape() != wanted.values().shape() ||
        (got.is_sparse() && !sparse::same_pattern(got, wanted))) {
      return concat(name, " has another storage, shape, type or pattern than it should");
    }
    std::string fault = compare(candidate.result, given, name, converted(got.values(), got.dtype()),
                                expectation, index);
    if (!fault.empty()) return fault;
  }
  return {};
}

std::string run_case(Candidate& candidate, const Call& call, const Case& given,
                     Expectation& expectation, Layout layout) {
  // It shares no factor with any operator's number of outputs, so each gets its turn.
  constexpr int kChancesPerSkip = 7;
  const auto may_be_sparse = [](const Operand& input) { return input.is(trait::kAnyStorage); };
  const bool makes_its_own = std::ranges::any_of(call.op.inputs, may_be_sparse);
  const Bytes inputs = bytes_of(given.memory);
  std::string fault;
  try {
    Mirror mirror(candidate.device);
    for (const Tensor& memory : given.memory) {
      mirror.add(memory);
    }
    if (makes_its_own) fault = run_into_new(candidate, call, given, mirror, expectation);
    if (fault.empty() && (!makes_its_own || call.results.size() == 1)) {
      fault = run_into_given(candidate, call, given, mirror, expectation, layout);
    }
    for (const Result& result : call.results) {
      if (fault.empty() && can_skip(candidate.kernel(), *result.operand) &&
          candidate.chances++ % kChancesPerSkip == 0) {
        fault = run_into_new(candidate, call, given, mirror, expectation, result.operand->name);
      }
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
    const auto kernel = std::ranges::find_if(backend.kernels, serves);
    if (kernel == backend.kernels.end()) continue;
    candidates.push_back({Registry({op}, {{backend.name, backend.device, {*kernel}}}),
                          {backend.device, index},
                          {op.name, dtype, backend.name, 0, 0, {}}});
  }
  if (candidates.empty()) return;

  const Registry reference = registry().only("reference");
  op.contract->cases(op.name, dtype, [&](const Case& given) {
    const Call call(*op.contract, given.request.arguments);
    Expectation expectation(reference, op, given, dtype);
    for (Candidate& candidate : candidates) {
      CheckResult& result = candidate.result;
      if (!result.failure.empty()) continue;
      if (call.unaccepted_by(candidate.kernel()) != nullptr) {
        ++result.declined;
        continue;
      }
      // With rows that are not contiguous, the kernel would be given other memory to write.
      const Layout layout = result.cases++ % 3 == 0 ? Layout::kRowMajor : Layout::kPadded;
      const std::string fault = run_case(candidate, call, given, expectation, layout);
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
    for (const DType dtype : op.contract->dtypes) {
      check::check_kernels(op, dtype, backends, index, results);
    }
  }
  return results;
}

}  // namespace oarlock
