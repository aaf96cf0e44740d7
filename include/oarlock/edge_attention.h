// Attention along the edges of a graph, which come as a tensor, with its gradients.
//
//   const auto [out, weights] = edge_attention(q, k, v, edge_index);
//
// q is [Nq, H, D], k is [Nk, H, D] and v is [Nk, H, Dv], all of one type: float32, float64, float16
// or bfloat16. The last two are summed in float32, which is then the type of the weights and gains.
// edge_index is [2, E]: each edge's source, which is a row of k and v, above its target, which is a
// row of q. Edges may come in any order, and a repeated one counts each time.
#pragma once

#include <optional>

#include "oarlock/export.h"
#include "oarlock/tensor.h"

namespace oarlock {

struct EdgeOptions {
  /// What multiplies each score. The default is 1/√D, or 1 with a score_vector.
  std::optional<double> scale{};
  /// [H, D]. With it, a score is score_vector · leaky_relu(query + key), and not query · key.
  std::optional<TensorView> score_vector{};
  double negative_slope = 0.2;
  /// [E, F]. It needs one of the maps, or both.
  std::optional<TensorView> edge_features{};
  /// [F, H, D] and [F, H, Dv]. An edge's key and value gain its features times these.
  std::optional<TensorView> key_map{};
  std::optional<TensorView> value_map{};
  /// [E], of booleans or integers. An edge whose entry is zero is left out, and is never read.
  std::optional<TensorView> edge_mask{};
  /// [E, H]. They multiply the weights after softmax, as dropout does.
  std::optional<TensorView> gains{};
};

struct EdgeOutputs {
  Tensor out;      ///< [Nq, H, Dv], with zeros for a node that no edge reaches
  Tensor weights;  ///< [E, H], in the edges' own order, and before the gains
};

/// An option that was given has a gradient.
struct EdgeGradients {
  Tensor dq;
  Tensor dk;
  Tensor dv;
  std::optional<Tensor> dscore_vector{};
  std::optional<Tensor> dedge_features{};
  std::optional<Tensor> dkey_map{};
  std::optional<Tensor> dvalue_map{};
  std::optional<Tensor> dgains{};
};

OARLOCK_API EdgeOutputs edge_attention(const TensorView& q, const TensorView& k,
                                       const TensorView& v, const TensorView& edge_index,
                                       const EdgeOptions& options = {});

/// The gradients, given `grad` for `out`. All else is as the forward call took and gave it.
/// `grad_weights` is the gradient for `weights`, if the loss depends on those too.
OARLOCK_API EdgeGradients edge_attention_backward(
    const TensorView& grad, const TensorView& q, const TensorView& k, const TensorView& v,
    const TensorView& weights, const TensorView& edge_index, const EdgeOptions& options = {},
    const std::optional<TensorView>& grad_weights = {});

}  // namespace oarlock
