#include "oarlock/registry.h"

#include <utility>

#include "base/message.h"
#include "core/call.h"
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

}  // namespace

Registry::Registry(std::vector<Operator> operators, std::vector<Backend> backends)
    : operators_(std::move(operators)), backends_(std::move(backends)) {}

const Operator& Registry::find(std::string_view name) const {
  return find_by_name(operators_, "operator", name);
}

Registry Registry::only(std::string_view backend) const {
  return {operators_, {find_by_name(backends_, "back end", backend)}};
}

std::vector<AnyArray> Registry::evaluate(std::string_view name, Arguments arguments,
                                         std::span<const AnyArray> outputs) const {
  Call checked(*find(name).contract, std::move(arguments));
  checked.run(backends_, outputs);
  std::vector<AnyArray> arrays;
  arrays.reserve(checked.results.size());
  for (Result& result : checked.results) {
    if (result.is_wanted) arrays.push_back(std::move(*result.array));
  }
  return arrays;
}

std::vector<Tensor> Registry::call(std::string_view name, Arguments arguments) const {
  const std::vector<AnyArray> arrays = evaluate(name, std::move(arguments));
  std::vector<Tensor> tensors;
  tensors.reserve(arrays.size());
  for (const AnyArray& array : arrays) {
    if (array.is_sparse()) {
      fail<TypeError>(name,
                      "a result is sparse, which Registry::call cannot return, but evaluate can");
    }
    tensors.push_back(as_tensor(array.values()));
  }
  return tensors;
}

void Registry::call(std::string_view name, Arguments arguments,
                    std::span<const MutableTensorView> outputs) const {
  // With none, evaluate would make its own.
  if (outputs.empty()) check_output_count(name, infer_outputs(find(name), arguments).size(), 0);
  evaluate(name, std::move(arguments), std::vector<AnyArray>(outputs.begin(), outputs.end()));
}

}  // namespace oarlock
