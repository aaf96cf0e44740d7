#include "ops/attention/definition.h"

#include "base/message.h"
#include "oarlock/attention.h"

namespace oarlock::attention {
namespace {

Operand per_head(const char* name, std::vector<std::string> dims) {
  return {.name = name, .dims = std::move(dims), .leading = 2};
}

void check(const Operator& op, const Arguments& arguments) {
  const auto& q = std::get<TensorView>(arguments.inputs[kQ]);
  const auto& k = std::get<TensorView>(arguments.inputs[kK]);
  if (q.rank() > 2) {
    const int64_t heads = q.shape()[q.rank() - 3];
    const int64_t kv_heads = k.shape()[k.rank() - 3];
    if (kv_heads == 0 ? heads != 0 : heads % kv_heads != 0) {
      fail(op.name, "k has ", kv_heads, " heads, which does not divide q's ", heads, " (q is ",
           q.shape(), ", k is ", k.shape(), ")");
    }
  }
}

}  // namespace

Operator forward_definition() {
  return {
      .name = kForward,
      .dtypes = {kFloat32, kFloat64, kFloat16, kBFloat16},
      .dimensions = {{.name = "B", .meaning = "batch size", .is_batch = true},
                     {.name = "H", .meaning = "number of heads", .limit = kMaxLength},
                     {.name = "Hkv", .meaning = "number of heads"},
                     {.name = "Lq", .meaning = "number of queries", .limit = kMaxLength},
                     {.name = "Lk", .meaning = "number of keys", .limit = kMaxLength},
                     {.name = "D", .meaning = "head size", .limit = kMaxHeadSize},
                     {.name = "Dv", .meaning = "head size", .limit = kMaxHeadSize}},
      .inputs = {per_head("q", {"B", "H", "Lq", "D"}),
                 per_head("k", {"B", "Hkv", "Lk", "D"}),
                 per_head("v", {"B", "Hkv", "Lk", "Dv"}),
                 {.name = "pattern",
                  .dims = {"B", "H", "Lq", "Lk"},
                  .kind = Operand::Kind::kPattern,
                  .leading = 2,
                  .broadcasts = true},
                 {.name = "key_mask",
                  .dims = {"B", "Lk"},
                  .kind = Operand::Kind::kMask,
                  .leading = 1,
                  .broadcasts = true,
                  .optional = true}},
      .attributes = {{"scale"}},
      .outputs =
          {per_head("out", {"B", "H", "Lq", "Dv"}),
           {.name = "lse", .dims = {"B", "H", "Lq"}, .kind = Operand::Kind::kSums, .leading = 2}},
      .check = check,
      .backward = kBackward,
  };
}

Operator backward_definition() {
  Operator op = forward_definition();
  op.name = kBackward;
  op.inputs.push_back(per_head("grad", op.outputs[0].dims));
  op.inputs.insert(op.inputs.end(), op.outputs.begin(), op.outputs.end());
  Operand& grad_lse = op.inputs.emplace_back(op.outputs[1]);
  grad_lse.name = "grad_lse";
  grad_lse.optional = true;
  op.outputs = {per_head("dq", op.inputs[kQ].dims), per_head("dk", op.inputs[kK].dims),
                per_head("dv", op.inputs[kV].dims)};
  op.backward.clear();
  return op;
}

}  // namespace oarlock::attention
