// Attention over a pattern, its weights, and their gradients.
#include "oarlock/attention.h"

#include "base/message.h"
#include "oarlock/attention_weights.h"
#include "ops/attention/definition.h"
#include "ops/attention/reference.h"
#include "ops/attention/relative_bias.h"
#include "ops/attention/weights_problem.h"

namespace oarlock {
namespace attention {
namespace {

/// The inputs that both operators start with.
extension::Definition define(Builtins& ops, const char* name) {
  extension::Definition op = define_with_values(ops, name);
  op.input("pattern", "B?, Hp?, Lq, Lk", trait::kPattern | trait::kBroadcasts | trait::kOptional)
      .size("Hp", "number of heads");
  return add_key_mask(op);
}

extension::Definition& add_bias(extension::Definition& op) {
  return op.input("bias", "B?, H?, nnz(pattern)", trait::kBroadcasts | trait::kOptional);
}

extension::Definition& add_relative_bias(extension::Definition& op) {
  return op
      .input("relative_bias", "H?, N", trait::kUnrounded | trait::kBroadcasts | trait::kOptional)
      .size("N", "number of entries", kMaxLength)
      .input("query_positions", "Lq", trait::kIndices | trait::kOptional)
      .input("key_positions", "Lk", trait::kIndices | trait::kOptional);
}

/// The options that they end with. A new one goes last, as an opt-in.
void add_options(extension::Definition& op) {
  add_key_range(add_softmax_options(add_bias(op)))
      .opt_in("pattern_of_key_heads",
              "a pattern with a head for each of k's, which are fewer than q's")
      .opt_in("key_range")
      .opt_in("pattern=None");
  add_relative_bias(op).opt_in("relative_bias");
}

extension::Definition define_weights(Builtins& ops, const char* name) {
  extension::Definition op = define_with_keys(ops, name);
  op.input("pattern", "B?, Hp?, Lq, Lk", trait::kPattern | trait::kBroadcasts)
      .size("Hp", "number of heads");
  return add_compute(
      add_score_options(add_relative_bias(add_bias(add_key_range(add_key_mask(op))))));
}

/// Returns whether the pattern has a head for each of k's, and those are fewer than q's.
bool check_pairs(const Call& call) {
  check_heads(call);
  check_relative_bias(call);
  const int64_t heads = call.size("H");
  const int64_t kv_heads = call.size("Hkv");
  // A compiler may not know the pattern yet.
  const auto* pattern = call.find<Pattern>("pattern");
  const int64_t own = pattern != nullptr ? call.size("Hp") : 1;
  if (own == 1 || own == heads) return false;
  if (own != kv_heads) {
    fail(call.op.name, "pattern's number of heads is ", own, ", but must be 1, q's ", heads,
         " or k's ", kv_heads, " (pattern is ", pattern->shape(), ", q is ",
         call.input("q").shape(), ")");
  }
  return true;
}

void rule(Call& call) {
  check_softmax_options(call);
  if (check_pairs(call)) call.use("pattern_of_key_heads");
}

void weights_rule(Call& call) {
  check_score_options(call);
  check_pairs(call);
}

/// An unknown pattern counts as full, and so does key_range.
template <int kOfKeys, int kOfValues>
double flops(const Call& call) {
  auto pairs = static_cast<double>(call.size("Lq") * call.size("Lk"));
  if (const auto* pattern = call.find<Pattern>("pattern")) {
    pairs = static_cast<double>(pattern->nnz()) /
            static_cast<double>(std::max<int64_t>(pattern->num_heads(), 1));
  }
  return flops_of_pairs(call, pairs, kOfKeys, kOfValues);
}

Request& add_biases(Request& request, const AttentionOptions& options) {
  return request.input("bias", options.bias)
      .input("relative_bias", options.relative_bias)
      .input("query_positions", options.query_positions)
      .input("key_positions", options.key_positions);
}

Request request(const char* op, const TensorView& q, const TensorView& k, const TensorView& v,
                const std::optional<Pattern>& pattern, const AttentionOptions& options) {
  return add_biases(request_for(op, q, k, v, options).input("pattern", pattern), options);
}

Request weights_request(const char* op, const TensorView& q, const TensorView& k,
                        const Pattern& pattern, const AttentionOptions& options) {
  if (options.dropout != 0) {
    fail(op, "dropout is ", options.dropout, ", but must be 0, as the weights come before it");
  }
  Request own(op);
  own.input("q", q).input("k", k).input("pattern", pattern);
  own.input("key_mask", options.key_mask)
      .input("key_range", options.key_range)
      .attribute("scale", options.scale)
      .attribute("softcap", options.softcap)
      .attribute("compute", kComputes.spell(options.compute));
  return add_biases(own, options);
}

void ask_for(Request& own, const char* op, const AttentionOptions& options,
             WantedGradients wanted) {
  if (wanted.bias && !options.bias) fail(op, "bias is missing, but its gradient is wanted");
  if (wanted.relative_bias && !options.relative_bias) {
    fail(op, "relative_bias is missing, but its gradient is wanted");
  }
  if (!wanted.bias) own.arguments.unwanted.emplace_back("dbias");
  if (!wanted.relative_bias) own.arguments.unwanted.emplace_back("drelative_bias");
}

Request backward_request(const TensorView& grad, const TensorView& q, const TensorView& k,
                         const TensorView& v, const TensorView& out, const TensorView& lse,
                         const std::optional<Pattern>& pattern, const AttentionOptions& options,
                         const std::optional<TensorView>& grad_lse, WantedGradients wanted) {
  constexpr const char* kName = "sparse_attention_backward";
  Request own = request(kName, q, k, v, pattern, options);
  own.input("grad", grad).input("out", out).input("lse", lse).input("grad_lse", grad_lse);
  ask_for(own, kName, options, wanted);
  return own;
}

}  // namespace
}  // namespace attention

void define_attention(Builtins& ops) {
  using namespace attention;
  extension::Definition forward = define(ops, "sparse_attention");
  add_options(add_outputs(forward).backward("sparse_attention_backward"));
  ops.implement("sparse_attention", {float_types(), rule, reference_forward, cases, flops<1, 1>});
  extension::Definition backward = define(ops, "sparse_attention_backward");
  add_options(add_gradients(backward).output_like("dbias", "bias"));
  backward.output_like("drelative_bias", "relative_bias");
  ops.implement("sparse_attention_backward", {float_types(),
                                              rule,
                                              reference_backward,
                                              cases,
                                              flops<3, 2>,
                                              {"dbias=None", "drelative_bias=None"}});

  define_weights(ops, "attention_weights")
      .output("weights", "B?, H?, nnz(pattern)")
      .backward("attention_weights_backward");
  ops.implement("attention_weights",
                {float_types(), weights_rule, reference_weights, weights_cases, flops<1, 0>});
  define_weights(ops, "attention_weights_backward")
      .input("grad", "B?, H?, nnz(pattern)")
      .output("dq", "B?, H?, Lq, D")
      .output("dk", "B?, Hkv?, Lk, D")
      .output_like("dbias", "bias")
      .output_like("drelative_bias", "relative_bias");
  ops.implement(
      "attention_weights_backward",
      {float_types(), weights_rule, reference_weights_backward, weights_cases, flops<3, 0>});
}

Tensor attention_weights(const TensorView& q, const TensorView& k, const Pattern& pattern,
                         const AttentionOptions& options) {
  return attention::weights_request("attention_weights", q, k, pattern, options).call()[0];
}

AttentionWeightsGradients attention_weights_backward(const TensorView& grad, const TensorView& q,
                                                     const TensorView& k, const Pattern& pattern,
                                                     const AttentionOptions& options,
                                                     WantedGradients wanted) {
  constexpr const char* kName = "attention_weights_backward";
  Request own = attention::weights_request(kName, q, k, pattern, options);
  attention::ask_for(own.input("grad", grad), kName, options, wanted);
  const std::vector<Tensor> results = own.call();
  AttentionWeightsGradients gradients{results[0], results[1]};
  if (wanted.bias) gradients.dbias = results[2];
  if (wanted.relative_bias) gradients.drelative_bias = results.back();
  return gradients;
}

AttentionOutputs<Tensor> sparse_attention(const TensorView& q, const TensorView& k,
                                          const TensorView& v,
                                          const std::optional<Pattern>& pattern,
                                          const AttentionOptions& options) {
  const std::vector<Tensor> results =
      attention::request("sparse_attention", q, k, v, pattern, options).call();
  return {results[0], results[1]};
}

void sparse_attention_into(const AttentionOutputs<MutableTensorView>& outputs, const TensorView& q,
                           const TensorView& k, const TensorView& v,
                           const std::optional<Pattern>& pattern, const AttentionOptions& options) {
  attention::request("sparse_attention", q, k, v, pattern, options)
      .evaluate({outputs.out, outputs.lse});
}

AttentionGradients<Tensor> sparse_attention_backward(const TensorView& grad, const TensorView& q,
                                                     const TensorView& k, const TensorView& v,
                                                     const TensorView& out, const TensorView& lse,
                                                     const std::optional<Pattern>& pattern,
                                                     const AttentionOptions& options,
                                                     const std::optional<TensorView>& grad_lse,
                                                     WantedGradients wanted) {
  const std::vector<Tensor> results =
      attention::backward_request(grad, q, k, v, out, lse, pattern, options, grad_lse, wanted)
          .call();
  AttentionGradients<Tensor> gradients{results[0], results[1], results[2]};
  if (wanted.bias) gradients.dbias = results[3];
  if (wanted.relative_bias) gradients.drelative_bias = results.back();
  return gradients;
}

void sparse_attention_backward_into(const AttentionGradients<MutableTensorView>& gradients,
                                    const TensorView& grad, const TensorView& q,
                                    const TensorView& k, const TensorView& v, const TensorView& out,
                                    const TensorView& lse, const std::optional<Pattern>& pattern,
                                    const AttentionOptions& options,
                                    const std::optional<TensorView>& grad_lse) {
  std::vector<AnyArray> outputs;
  for (const auto& output : std::initializer_list<std::optional<MutableTensorView>>{
           gradients.dq, gradients.dk, gradients.dv, gradients.dbias, gradients.drelative_bias}) {
    if (output) outputs.emplace_back(*output);
  }
  const WantedGradients wanted{gradients.dbias.has_value(), gradients.drelative_bias.has_value()};
  attention::backward_request(grad, q, k, v, out, lse, pattern, options, grad_lse, wanted)
      .evaluate(outputs);
}

BiasedAttentionGradients<Tensor> biased_attention_backward(
    const TensorView& grad, const TensorView& q, const TensorView& k, const TensorView& v,
    const TensorView& out, const TensorView& lse, const Pattern& pattern,
    const AttentionOptions& options, const std::optional<TensorView>& grad_lse) {
  const AttentionGradients<Tensor> all = sparse_attention_backward(
      grad, q, k, v, out, lse, pattern, options, grad_lse, {.bias = true});
  return {all.dq, all.dk, all.dv, all.dbias.value()};
}

void biased_attention_backward_into(const BiasedAttentionGradients<MutableTensorView>& gradients,
                                    const TensorView& grad, const TensorView& q,
                                    const TensorView& k, const TensorView& v, const TensorView& out,
                                    const TensorView& lse, const Pattern& pattern,
                                    const AttentionOptions& options,
                                    const std::optional<TensorView>& grad_lse) {
  sparse_attention_backward_into({gradients.dq, gradients.dk, gradients.dv, gradients.dbias}, grad,
                                 q, k, v, out, lse, pattern, options, grad_lse);
}

}  // namespace oarlock
