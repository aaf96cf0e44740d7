// The typed C++ interface, over the registry.
#include "oarlock/linear.h"

#include <array>

#include "oarlock/registry.h"
#include "ops/linear/definition.h"

namespace oarlock {
namespace {

Arguments layer_arguments(const TensorView& x, const Weight& w, const LinearOptions& options) {
  return {.inputs = {x, std::visit([](const auto& weight) { return Input(weight); }, w),
                     options.bias ? Input(*options.bias) : Input()},
          .attributes = {layer::kActivations.spell(options.activation),
                         options.compute ? Attribute(to_string(*options.compute)) : Attribute(),
                         options.alpha}};
}

Arguments with_grad(Arguments arguments, const TensorView& grad) {
  arguments.inputs.emplace_back(grad);
  return arguments;
}

}  // namespace

Tensor linear(const TensorView& x, const Weight& w, const LinearOptions& options) {
  return registry().call(layer::kForward, layer_arguments(x, w, options))[0];
}

void linear_into(const MutableTensorView& y, const TensorView& x, const Weight& w,
                 const LinearOptions& options) {
  registry().call(layer::kForward, layer_arguments(x, w, options), std::array{y});
}

LinearGradients<Tensor> linear_backward(const TensorView& grad, const TensorView& x,
                                        const Weight& w, const LinearOptions& options) {
  const std::vector<Tensor> results =
      registry().call(layer::kBackward, with_grad(layer_arguments(x, w, options), grad));
  return {results[0], results[1], results[2]};
}

void linear_backward_into(const LinearGradients<MutableTensorView>& gradients,
                          const TensorView& grad, const TensorView& x, const Weight& w,
                          const LinearOptions& options) {
  registry().call(layer::kBackward, with_grad(layer_arguments(x, w, options), grad),
                  std::array{gradients.dx, gradients.dw, gradients.dbias});
}

}  // namespace oarlock
