#include "ops/attention/definition.h"

#include "base/message.h"

namespace oarlock::attention {

extension::Definition define_with_keys(Builtins& ops, const char* name) {
  return ops.define(name)
      .input("q", "B?, H?, Lq, D", trait::kBatched)
      .input("k", "B?, Hkv?, Lk, D")
      .size("B", "batch size")
      .size("H", "number of heads", kMaxLength)
      .size("Hkv", "number of heads")
      .size("Lq", "number of queries", kMaxLength)
      .size("Lk", "number of keys", kMaxLength)
      .size("D", "head size", kMaxHeadSize);
}

extension::Definition define_with_values(Builtins& ops, const char* name) {
  return define_with_keys(ops, name)
      .input("v", "B?, Hkv?, Lk, Dv")
      .size("Dv", "head size", kMaxHeadSize);
}

extension::Definition& add_key_mask(extension::Definition& op) {
  return op.input("key_mask", "B?, Lk", trait::kMask | trait::kBroadcasts | trait::kOptional);
}

extension::Definition& add_key_range(extension::Definition& op) {
  return op.input("key_range", "B?, Lq, 2",
                  trait::kIndices | trait::kBroadcasts | trait::kOptional);
}

extension::Definition& add_compute(extension::Definition& op) {
  return op.option<std::string>("compute")
      .choices("compute", {kComputes.names.begin(), kComputes.names.end()})
      .permission("compute");
}

extension::Definition& add_score_options(extension::Definition& op) {
  return op.option<double>("scale", trait::kFinite).option<double>("softcap", trait::kFinite);
}

extension::Definition& add_softmax_options(extension::Definition& op) {
  // The array is added to the seed, which a compiled program cannot vary.
  op.input("seed_array", "", trait::kMask | trait::kOptional);
  return add_compute(
      add_score_options(op).option<double>("dropout", trait::kFinite).option<int64_t>("seed"));
}

extension::Definition& add_outputs(extension::Definition& op) {
  return op.output("out", "B?, H?, Lq, Dv").output("lse", "B?, H?, Lq", trait::kSums);
}

extension::Definition& add_gradients(extension::Definition& op) {
  return op.input("grad", "B?, H?, Lq, Dv")
      .input("out", "B?, H?, Lq, Dv")
      .input("lse", "B?, H?, Lq", trait::kSums)
      .input("grad_lse", "B?, H?, Lq", trait::kSums | trait::kOptional)
      .output("dq", "B?, H?, Lq, D")
      .output("dk", "B?, Hkv?, Lk, D")
      .output("dv", "B?, Hkv?, Lk, Dv");
}

void check_heads(const Call& call) {
  const int64_t heads = call.size("H");
  const int64_t kv_heads = call.size("Hkv");
  if (kv_heads == 0 ? heads == 0 : heads % kv_heads == 0) return;
  fail(call.op.name, "k has ", kv_heads, " heads, which does not divide q's ", heads, " (q is ",
       call.input("q").shape(), ", k is ", call.input("k").shape(), ")");
}

void check_compute(const Call& call) {
  const std::string compute = call.attribute<std::string>("compute").value_or("float");
  const DType dtype = call.input("q").dtype();
  // The values of any other type could overflow float16.
  const bool fits =
      compute == "float16" ? dtype == kFloat16 : dtype == kBFloat16 || dtype == kFloat32;
  if (compute == "float" || fits) return;
  fail(call.op.name, "compute is '", compute, "', which needs q to be ",
       compute == "float16" ? "float16" : "bfloat16 or float32", ", but q is ", dtype);
}

void check_score_options(const Call& call) {
  if (const double cap = call.attribute<double>("softcap").value_or(1); cap <= 0) {
    fail(call.op.name, "softcap is ", cap, ", but must be positive, or be left out");
  }
  check_compute(call);
}

void check_softmax_options(const Call& call) {
  const std::string& who = call.op.name;
  check_score_options(call);
  const double dropout = call.attribute<double>("dropout").value_or(0);
  if (dropout < 0 || dropout > 1) fail(who, "dropout is ", dropout, ", but must be from 0 to 1");
  if (dropout > 0 && !call.has("seed") && !call.has("seed_array")) {
    fail(who, "seed is missing, but dropout needs one, the same forward and backward");
  }
}

void check_block_size(const Call& call) {
  const int64_t size = call.attribute<int64_t>("block_size").value_or(1);
  if (size >= 1 && size <= kMaxLength) return;
  fail(call.op.name, "block_size is ", size, ", but must be from 1 to ", kMaxLength);
}

double flops_of_pairs(const Call& call, double pairs, int of_keys, int of_values) {
  const auto size = [&](const char* name) { return static_cast<double>(call.size(name)); };
  const double values = of_values > 0 ? of_values * size("Dv") : 0;
  return 2 * size("B") * size("H") * pairs * (of_keys * size("D") + values);
}

}  // namespace oarlock::attention
