// Patterns that follow from positions alone.
#include <algorithm>
#include <numeric>
#include <vector>

#include "base/memory.h"
#include "base/message.h"
#include "core/integers.h"
#include "core/layout.h"
#include "core/pattern/key_sorter.h"
#include "core/pattern/storage.h"

namespace oarlock {
namespace {

/// The key that a query lines up with. It is negative if there are more queries than keys.
int64_t position_of(int64_t query, Extent shape) {
  return query + shape.keys - shape.queries;
}

void check_at_least(std::string_view who, std::string_view name, int64_t value, int64_t least) {
  if (value < least) fail(who, name, " is ", value, ", but must be at least ", least);
}

Pattern make_window(std::string_view who, Extent shape, int64_t left, int64_t right,
                    int64_t dilation) {
  // Nothing lies further than this, and now no product below can overflow.
  left = std::min(left, kMaxLength);
  right = std::min(right, kMaxLength);
  dilation = std::min(dilation, kMaxLength + 1);
  const auto make_row = [=](int64_t, int64_t query, RunWriter& row) {
    const int64_t position = position_of(query, shape);
    const int64_t low =
        position < 0 ? ceil_div(-position, dilation) : -std::min(left, position / dilation);
    const int64_t high = std::min(right, (shape.keys - 1 - position) / dilation);
    if (low > high) return;
    row.add_run({static_cast<int32_t>(position + low * dilation),
                 static_cast<int32_t>(high - low + 1), static_cast<int32_t>(dilation)});
  };
  return build_pattern(who, {shape.queries, shape.keys},
                       {.runs = static_cast<double>(std::min(shape.queries, shape.keys))},
                       make_row);
}

}  // namespace

Pattern Pattern::causal(Extent shape) {
  return make_window("Pattern.causal", shape, kMaxLength, 0, 1);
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
  const std::span<const int32_t> sorted = KeySorter().sort_unique(given);
  std::vector<KeyRun> runs;
  RunWriter writer(runs);
  writer.add_keys(sorted);
  writer.end_row();

  const auto make_row = [&](int64_t, int64_t query, RunWriter& row) {
    if (std::binary_search(sorted.begin(), sorted.end(), position_of(query, shape))) {
      return row.add_range(0, shape.keys);
    }
    for (const KeyRun& run : runs) {
      row.add_run(run);
    }
  };
  const int64_t ordinary = std::max<int64_t>(shape.queries - std::ssize(sorted), 0);
  const auto total = static_cast<double>(ordinary * std::ssize(runs));
  return build_pattern(kWho, {shape.queries, shape.keys}, {.entries = total, .runs = total},
                       make_row);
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

  const auto make_row = [&](int64_t head, int64_t query, RunWriter& row) {
    const int64_t* own = &ends[head * count];
    const int64_t* end = std::upper_bound(own, own + count, query);
    row.add_range(end == own ? 0 : end[-1], *end);
  };
  const double rows = static_cast<double>(element_count(heads)) * static_cast<double>(total);
  return build_pattern(kWho, heads + Dims{total, total}, {.runs = rows}, make_row);
}

}  // namespace oarlock
