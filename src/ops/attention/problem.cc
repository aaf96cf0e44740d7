#include "ops/attention/problem.h"

#include <algorithm>
#include <cmath>

#include "core/integers.h"
#include "core/layout.h"

namespace oarlock::attention {
namespace {

uint64_t seed_of(const Call& call) {
  auto seed = static_cast<uint64_t>(call.attribute<int64_t>("seed").value_or(0));
  if (const TensorView* array = call.optional_input("seed_array")) {
    visit_integers(*array, [&](const auto* value) { seed += static_cast<uint64_t>(+*value); });
  }
  return seed;
}

}  // namespace

HeadMap::HeadMap(const Dims& own, int64_t heads, int64_t heads_per_kv)
    : strides_(broadcast_strides(own, row_major_strides(own), 2)) {
  if (strides_[1] != 0 && own[own.size() - 1] != heads) {
    sharing_heads_ = std::max<int64_t>(heads_per_kv, 1);
  }
}

Selection::Selection(const Call& call, const TensorView& indices, int64_t keys)
    : indices(indices),
      block_size(call.attribute<int64_t>("block_size").value_or(1)),
      blocks(ceil_div(keys, block_size)),
      call_(call) {}

void Selection::refuse(int64_t batch, int64_t list, int64_t query, int64_t place,
                       int64_t value) const {
  const int omitted = call_.shapes.omitted(call_.op.inputs[0]);
  const int64_t keys = call_.size("Lk");
  fail(call_.op.name, "indices", Dims{batch, list, query, place}.slice(omitted, 4), " is ", value,
       ", but must be below ", blocks, ", as k has ", keys, " keys",
       block_size > 1 ? concat(" and block_size is ", block_size, ": an entry names a block") : "");
}

Geometry::Geometry(const Call& call, const Dims& q, const Dims& v)
    : KeyLimits(call),
      pattern(place_of(call.op.inputs, "pattern") ? call.find<Pattern>("pattern") : nullptr),
      batches(q[0]),
      heads(q[1]),
      kv_heads(v[1]),
      heads_per_kv(kv_heads == 0 ? 0 : heads / kv_heads),
      head_size(static_cast<int>(q[3])),
      value_size(static_cast<int>(v[3])),
      scale(call.attribute<double>("scale").value_or(1 / std::sqrt(std::max(head_size, 1)))),
      softcap(call.attribute<double>("softcap")),
      dropout(call.attribute<double>("dropout").value_or(0)),
      seed(seed_of(call)),
      pattern_heads_(pattern != nullptr ? leading_dims(pattern->shape(), 2) : Dims(), heads,
                     heads_per_kv) {
  if (const TensorView* given = input_if_any(call, "indices"))
    selection.emplace(call, *given, keys);
  if (input_if_any(call, "relative_bias") != nullptr) relative_bias.emplace(call, *this);
}

}  // namespace oarlock::attention
