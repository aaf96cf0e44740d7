// The typed C++ interface, over the registry.
#include "oarlock/inverse.h"

#include <array>

#include "oarlock/registry.h"
#include "ops/inverse/definition.h"

namespace oarlock {

Tensor inverse(const TensorView& a) {
  return registry().call(inversion::kForward, {{a}, {}})[0];
}

void inverse_into(const MutableTensorView& y, const TensorView& a) {
  registry().call(inversion::kForward, {{a}, {}}, std::array{y});
}

InverseResults<Tensor> inverse_ex(const TensorView& a) {
  const std::vector<Tensor> results = registry().call(inversion::kWithVerdicts, {{a}, {}});
  return {results[0], results[1], results[2]};
}

void inverse_ex_into(const InverseResults<MutableTensorView>& results, const TensorView& a) {
  registry().call(inversion::kWithVerdicts, {{a}, {}},
                  std::array{results.inverse, results.info, results.rcond});
}

Tensor inverse_backward(const TensorView& grad, const TensorView& y) {
  return registry().call(inversion::kBackward, {{y, grad}, {}})[0];
}

void inverse_backward_into(const MutableTensorView& da, const TensorView& grad,
                           const TensorView& y) {
  registry().call(inversion::kBackward, {{y, grad}, {}}, std::array{da});
}

}  // namespace oarlock
