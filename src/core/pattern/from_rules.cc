// Patterns that follow from positions alone.
#include <numeric>
#include <vector>

#include "base/memory.h"
#include "base/message.h"
#include "base/parallel.h"
#include "core/integers.h"
#include "core/layout.h"
#include "core/pattern/key_sorter.h"
#include "core/pattern/neighborhood.h"
#include "core/pattern/rules.h"
#include "core/pattern/storage.h"

namespace oarlock {
namespace {

void check_at_least(std::string_view who, std::string_view name, int64_t value, int64_t least) {
  if (value < least) fail(who, name, " is ", value, ", but must be at least ", least);
}

Pattern make_window(std::string_view who, Extent shape, int64_t left, int64_t right,
                    int64_t dilation) {
  return define_pattern(who, {shape.queries, shape.keys},
                        [&](int64_t) { return window_rule(shape, left, right, dilation); });
}

}  // namespace

Pattern Pattern::from_rule(const std::function<bool(int64_t, int64_t)>& rule, Extent shape) {
  constexpr std::string_view kWho = "Pattern.from_rule";
  if (!rule) fail(kWho, "rule is empty, but must be a function");
  const double cells = static_cast<double>(shape.queries) * static_cast<double>(shape.keys);
  return build_pattern(kWho, {shape.queries, shape.keys}, {.entries = cells},
                       [&](int64_t, int64_t query, RunWriter& row) {
                         stop_if_interrupted();
                         for (int32_t key = 0; key < shape.keys; ++key) {
                           if (rule(query, key)) row.add_key(key);
                         }
                       });
}

Pattern Pattern::full(Extent shape) {
  return make_window("Pattern.full", shape, kMaxLength, kMaxLength, 1);
}

Pattern Pattern::causal(Extent shape, Corner corner) {
  constexpr std::string_view kWho = "Pattern.causal";
  if (corner == Corner::kBottomRight) return make_window(kWho, shape, kMaxLength, 0, 1);
  return define_pattern(kWho, {shape.queries, shape.keys},
                        [&](int64_t) { return top_left_rule(shape); });
}

Pattern Pattern::neighborhood(const std::vector<GridAxis>& axes) {
  const int64_t tokens = check_grid(axes);
  return define_pattern("Pattern.neighborhood", {tokens, tokens},
                        [&](int64_t) { return neighborhood_rule(axes); });
}

Pattern Pattern::window(Extent shape, int64_t left, int64_t right, int64_t dilation) {
  constexpr std::string_view kWho = "Pattern.window";
  check_at_least(kWho, "left", left, 0);
  check_at_least(kWho, "right", right, 0);
  check_at_least(kWho, "dilation", dilation, 1);
  return make_window(kWho, shape, left, right, dilation);
}

Pattern Pattern::global_tokens(Extent shape, const TensorView& tokens) {
  constexpr std::string_view kWho = "Pattern.global_tokens";
  check_pattern_shape(kWho, {shape.queries, shape.keys});
  const IndexArgument token_list(kWho, "tokens", tokens, 1, 1);
  std::vector<int32_t> given(token_list.length());
  token_list.read(0, 0, token_list.length(), shape.keys - 1,
                  concat("the pattern has ", shape.keys, " keys"), given.data());
  given.resize(KeySorter().sort_unique(given).size());
  return define_pattern(kWho, {shape.queries, shape.keys},
                        [&](int64_t) { return global_tokens_rule(shape, given); });
}

Pattern Pattern::documents(const TensorView& lengths) {
  constexpr std::string_view kWho = "Pattern.documents";
  const IndexArgument length_list(kWho, "lengths", lengths, 1, kMaxPatternRank - 1);
  const Dims heads = leading_dims(lengths.shape(), 1);
  const int64_t count = length_list.length();
  const std::string why = concat("a length must be from 0 to ", kMaxLength);

  const Buffer<int64_t> ends(lengths.size());
  int64_t total = 0;
  for (int64_t head = 0; head * count < lengths.size(); ++head) {
    int64_t* own = &ends[head * count];
    length_list.read(head, 0, count, kMaxLength, why, own);
    std::partial_sum(own, own + count, own);
    if (head == 0) total = own[count - 1];
    if (own[count - 1] != total) {
      fail(kWho, element_name("lengths", head, heads), " adds up to ", own[count - 1],
           ", but must add up to ", total, ", as the first row does");
    }
  }

  // Rows of lengths are nearly always a batch, but a pattern's one leading dimension is its heads.
  if (heads.size() == 1 && heads[0] > 1) {
    fail(kWho, "lengths is ", lengths.shape(), ", whose rows could be batch items or heads, but ",
         "must be [n] or [B, H, n]: pass lengths[:, None] for items, or lengths[None] for heads");
  }
  return define_pattern(kWho, heads + Dims{total, total}, [&](int64_t head) {
    return documents_rule({ends.data() + head * count, ends.data() + (head + 1) * count});
  });
}

}  // namespace oarlock
