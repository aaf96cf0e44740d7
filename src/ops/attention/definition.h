// What the definitions of attention's operators have in common.
#pragma once

#include "oarlock/attention.h"
#include "ops/attention/modes.h"
#include "ops/kit/builtins.h"
#include "ops/kit/request.h"

namespace oarlock::attention {

inline std::vector<DType> float_types() {
  return {kFloat32, kFloat64, kFloat16, kBFloat16};
}

/// An operator that starts with q and k.
extension::Definition define_with_keys(Builtins& ops, const char* name);
/// One that starts with q, k and v.
extension::Definition define_with_values(Builtins& ops, const char* name);

extension::Definition& add_key_mask(extension::Definition& op);
extension::Definition& add_key_range(extension::Definition& op);
extension::Definition& add_compute(extension::Definition& op);
/// The scale and the soft cap.
extension::Definition& add_score_options(extension::Definition& op);
/// The scale, the soft cap, dropout and `compute`.
extension::Definition& add_softmax_options(extension::Definition& op);

extension::Definition& add_outputs(extension::Definition& op);
/// What the backward pass takes beside the forward call's inputs, and its three gradients.
extension::Definition& add_gradients(extension::Definition& op);

// For rules.

void check_heads(const Call& call);
void check_compute(const Call& call);
void check_score_options(const Call& call);
void check_softmax_options(const Call& call);
void check_block_size(const Call& call);

/// For so many pairs in each head, with so many products of the head size and of the values' size.
double flops_of_pairs(const Call& call, double pairs, int of_keys, int of_values);

/// With the options that AttentionOptions and SelectedOptions share.
template <class Options>
Request request_for(const char* op, const TensorView& q, const TensorView& k, const TensorView& v,
                    const Options& options) {
  Request own(op);
  own.input("q", q).input("k", k).input("v", v);
  own.input("key_mask", options.key_mask)
      .input("key_range", options.key_range)
      .attribute("scale", options.scale)
      .attribute("softcap", options.softcap)
      .attribute("dropout", options.dropout)
      .attribute("seed", options.seed)
      .attribute("compute", kComputes.spell(options.compute));
  return own;
}

}  // namespace oarlock::attention
