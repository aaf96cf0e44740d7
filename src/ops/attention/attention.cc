// The typed C++ interface, over the registry.
#include "oarlock/attention.h"

#include <array>

#include "oarlock/registry.h"
#include "ops/attention/definition.h"

namespace oarlock {
namespace {

Arguments forward_arguments(const TensorView& q, const TensorView& k, const TensorView& v,
                            const Pattern& pattern, const AttentionOptions& options) {
  return {.inputs = {q, k, v, pattern, options.key_mask ? Input(*options.key_mask) : Input()},
          .attributes = {options.scale ? Attribute(*options.scale) : Attribute()}};
}

Arguments with_results(Arguments arguments, const TensorView& grad, const TensorView& out,
                       const TensorView& lse, const std::optional<TensorView>& grad_lse) {
  arguments.inputs.insert(arguments.inputs.end(),
                          {grad, out, lse, grad_lse ? Input(*grad_lse) : Input()});
  return arguments;
}

}  // namespace

AttentionOutputs<Tensor> sparse_attention(const TensorView& q, const TensorView& k,
                                          const TensorView& v, const Pattern& pattern,
                                          const AttentionOptions& options) {
  const std::vector<Tensor> results =
      registry().call(attention::kForward, forward_arguments(q, k, v, pattern, options));
  return {results[0], results[1]};
}

void sparse_attention_into(const AttentionOutputs<MutableTensorView>& outputs, const TensorView& q,
                           const TensorView& k, const TensorView& v, const Pattern& pattern,
                           const AttentionOptions& options) {
  registry().call(attention::kForward, forward_arguments(q, k, v, pattern, options),
                  std::array{outputs.out, outputs.lse});
}

AttentionGradients<Tensor> sparse_attention_backward(const TensorView& grad, const TensorView& q,
                                                     const TensorView& k, const TensorView& v,
                                                     const TensorView& out, const TensorView& lse,
                                                     const Pattern& pattern,
                                                     const AttentionOptions& options,
                                                     const std::optional<TensorView>& grad_lse) {
  const std::vector<Tensor> results = registry().call(
      attention::kBackward,
      with_results(forward_arguments(q, k, v, pattern, options), grad, out, lse, grad_lse));
  return {results[0], results[1], results[2]};
}

void sparse_attention_backward_into(const AttentionGradients<MutableTensorView>& gradients,
                                    const TensorView& grad, const TensorView& q,
                                    const TensorView& k, const TensorView& v, const TensorView& out,
                                    const TensorView& lse, const Pattern& pattern,
                                    const AttentionOptions& options,
                                    const std::optional<TensorView>& grad_lse) {
  registry().call(
      attention::kBackward,
      with_results(forward_arguments(q, k, v, pattern, options), grad, out, lse, grad_lse),
      std::array{gradients.dq, gradients.dk, gradients.dv});
}

}  // namespace oarlock
