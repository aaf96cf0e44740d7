// Attention along a graph's edges, and its gradients.
#include "oarlock/edge_attention.h"

#include <array>

#include "base/message.h"
#include "ops/attention/definition.h"
#include "ops/edge_attention/problem.h"

namespace oarlock {
namespace graphs {
namespace {

/// The options that have gradients, each with its gradient's name.
constexpr std::array<std::array<const char*, 2>, 5> kLearned{{{"score_vector", "dscore_vector"},
                                                              {"edge_features", "dedge_features"},
                                                              {"key_map", "dkey_map"},
                                                              {"value_map", "dvalue_map"},
                                                              {"gains", "dgains"}}};

extension::Definition define(Builtins& ops, const char* name) {
  return ops.define(name)
      .input("q", "Nq, H, D")
      .input("k", "Nk, H, D")
      .input("v", "Nk, H, Dv")
      .input("edge_index", "2, E", trait::kIndices)
      .input("score_vector", "H, D", trait::kOptional)
      .input("edge_features", "E, F", trait::kOptional)
      .input("key_map", "F, H, D", trait::kOptional)
      .input("value_map", "F, H, Dv", trait::kOptional)
      .input("edge_mask", "E", trait::kMask | trait::kOptional)
      .input("gains", "E, H", trait::kSums | trait::kOptional)
      .option<double>("scale", trait::kFinite)
      .attribute<double>("negative_slope", 0.2)
      .size("Nq", "number of nodes", kMaxLength)
      .size("Nk", "number of nodes", kMaxLength)
      .size("E", "number of edges", kMaxLength)
      .size("H", "number of heads", kMaxHeadSize)
      .size("D", "head size", kMaxHeadSize)
      .size("Dv", "head size", kMaxHeadSize)
      .size("F", "number of features", kMaxHeadSize);
}

void rule(Call& call) {
  const bool has_map = call.has("key_map") || call.has("value_map");
  if (has_map == call.has("edge_features")) return;
  fail(call.op.name, has_map ? "edge_features is missing, but key_map and value_map are only for it"
                             : "key_map and value_map are missing, but edge_features needs one");
}

template <int kOfKeys, int kOfValues>
double flops(const Call& call) {
  const auto size = [&](const char* name) { return static_cast<double>(call.size(name)); };
  return 2 * size("E") * size("H") * (kOfKeys * size("D") + kOfValues * size("Dv"));
}

Request request(const char* op, const TensorView& q, const TensorView& k, const TensorView& v,
                const TensorView& edge_index, const EdgeOptions& options) {
  Request own(op);
  own.input("q", q).input("k", k).input("v", v).input("edge_index", edge_index);
  own.input("score_vector", options.score_vector)
      .input("edge_features", options.edge_features)
      .input("key_map", options.key_map)
      .input("value_map", options.value_map)
      .input("edge_mask", options.edge_mask)
      .input("gains", options.gains)
      .attribute("scale", options.scale)
      .attribute("negative_slope", options.negative_slope);
  return own;
}

}  // namespace
}  // namespace graphs

void define_edge_attention(Builtins& ops) {
  graphs::define(ops, "edge_attention")
      .output("out", "Nq, H, Dv")
      .output("weights", "E, H", trait::kSums)
      .backward("edge_attention_backward");
  ops.implement("edge_attention", {attention::float_types(), graphs::rule,
                                   graphs::reference_forward, graphs::cases, graphs::flops<1, 1>});
  extension::Definition backward = graphs::define(ops, "edge_attention_backward");
  backward.input("grad", "Nq, H, Dv")
      .input("weights", "E, H", trait::kSums)
      .input("grad_weights", "E, H", trait::kSums | trait::kOptional)
      .output("dq", "Nq, H, D")
      .output("dk", "Nk, H, D")
      .output("dv", "Nk, H, Dv");
  for (const auto& [name, gradient] : graphs::kLearned) {
    backward.output_like(gradient, name);
  }
  ops.implement("edge_attention_backward",
                {attention::float_types(), graphs::rule, graphs::reference_backward, graphs::cases,
                 graphs::flops<2, 2>});
}

EdgeOutputs edge_attention(const TensorView& q, const TensorView& k, const TensorView& v,
                           const TensorView& edge_index, const EdgeOptions& options) {
  const std::vector<Tensor> results =
      graphs::request("edge_attention", q, k, v, edge_index, options).call();
  return {results[0], results[1]};
}

EdgeGradients edge_attention_backward(const TensorView& grad, const TensorView& q,
                                      const TensorView& k, const TensorView& v,
                                      const TensorView& weights, const TensorView& edge_index,
                                      const EdgeOptions& options,
                                      const std::optional<TensorView>& grad_weights) {
  Request own = graphs::request("edge_attention_backward", q, k, v, edge_index, options);
  const std::vector<Tensor> results =
      own.input("grad", grad).input("weights", weights).input("grad_weights", grad_weights).call();
  size_t taken = 3;
  const auto of = [&](const std::optional<TensorView>& option) {
    return option ? std::optional(results[taken++]) : std::nullopt;
  };
  return {results[0],
          results[1],
          results[2],
          of(options.score_vector),
          of(options.edge_features),
          of(options.key_map),
          of(options.value_map),
          of(options.gains)};
}

}  // namespace oarlock
