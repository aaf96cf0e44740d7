// The list of built-in operators and back ends.
#include "backends/cpu/backends.h"
#include "oarlock/registry.h"
#include "ops/attention/definition.h"
#include "ops/attention/reference.h"
#include "ops/elementwise/definition.h"
#include "ops/elementwise/reference.h"
#include "ops/inverse/definition.h"
#include "ops/inverse/reference.h"
#include "ops/linear/definition.h"
#include "ops/linear/reference.h"

namespace oarlock {
namespace {

Registry make_registry() {
  std::vector<Backend> backends = cpu::tuned_backends();
  Backend& reference = backends.emplace_back(Backend{.name = "reference", .kernels = {}});
  for (const auto& kernels : {attention::reference_kernels(), layer::reference_kernels(),
                              inversion::reference_kernels(), elementwise::reference_kernels()}) {
    reference.kernels.insert(reference.kernels.end(), kernels.begin(), kernels.end());
  }
  std::vector<Operator> operators = {
      attention::forward_definition(), attention::backward_definition(),
      layer::forward_definition(),     layer::backward_definition(),
      inversion::forward_definition(), inversion::verdicts_definition(),
      inversion::backward_definition()};
  for (Operator& op : elementwise::definitions()) {
    operators.push_back(std::move(op));
  }
  return {std::move(operators), std::move(backends)};
}

}  // namespace

const Registry& registry() {
  // Never destroyed, as another thread may be in a call when the process exits.
  static const Registry* const builtins = new Registry(make_registry());
  return *builtins;
}

}  // namespace oarlock
