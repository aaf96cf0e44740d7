// The weights that sparse_attention gives to a pattern's pairs, with their gradients.
//
//   const Tensor weights = attention_weights(q, k, pattern);
//
// The arguments are those of attention.h. Dropout is refused.
#pragma once

#include <optional>

#include "oarlock/attention.h"

namespace oarlock {

/// [B, H, nnz], of q's type, in Pattern::to_csr()'s order. A pair that an option hides has 0, and
/// so has a place past the pairs of its head.
OARLOCK_API Tensor attention_weights(const TensorView& q, const TensorView& k,
                                     const Pattern& pattern, const AttentionOptions& options = {});

struct AttentionWeightsGradients {
  Tensor dq;
  Tensor dk;
  std::optional<Tensor> dbias{};
  std::optional<Tensor> drelative_bias{};
};

/// The gradients, given `grad` for the weights. All else is as the forward call took it.
OARLOCK_API AttentionWeightsGradients attention_weights_backward(
    const TensorView& grad, const TensorView& q, const TensorView& k, const Pattern& pattern,
    const AttentionOptions& options = {}, WantedGradients wanted = {});

}  // namespace oarlock
