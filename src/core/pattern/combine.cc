// Patterns from other patterns. The work goes by runs, not by pairs, wherever the steps allow.
#include <algorithm>
#include <numeric>
#include <utility>

#include "base/message.h"
#include "core/layout.h"
#include "core/pattern/storage.h"

namespace oarlock {
namespace {

/// The keys of a row that are not yet used up.
class RowCursor {
 public:
  explicit RowCursor(std::span<const KeyRun> runs) : rest_(runs) { refill(); }

  [[nodiscard]] bool done() const { return front_.count == 0; }
  [[nodiscard]] const KeyRun& front() const { return front_; }

  /// Removes and returns the keys of front() that are below `key`.
  KeyRun take_below(int64_t key) {
    const KeyRun taken = take_front(front_, count_below(front_, key));
    refill();
    return taken;
  }

 private:
  void refill() {
    if (front_.count > 0 || rest_.empty()) return;
    front_ = rest_.front();
    rest_ = rest_.subspan(1);
  }

  std::span<const KeyRun> rest_;
  KeyRun front_;
};

/// Puts first the cursor with the lower key or, if they are level, the finer step.
void order(RowCursor& a, RowCursor& b) {
  if (std::pair(b.front().start, b.front().step) < std::pair(a.front().start, a.front().step)) {
    std::swap(a, b);
  }
}

void write_union(RowCursor a, RowCursor b, RunWriter& row) {
  while (!a.done() && !b.done()) {
    order(a, b);
    if (a.front().start < b.front().start) {
      row.add_run(a.take_below(b.front().start));
    } else {
      const bool a_covers_b = b.front().step % a.front().step == 0;
      b.take_below((a_covers_b ? a.front().last() : a.front().start) + 1);
    }
  }
  for (RowCursor& rest = a.done() ? b : a; !rest.done();) {
    row.add_run(rest.take_below(kMaxLength));
  }
}

void write_intersection(RowCursor a, RowCursor b, RunWriter& row) {
  while (!a.done() && !b.done()) {
    order(a, b);
    const int32_t start = a.front().start;
    if (start < b.front().start) {
      a.take_below(b.front().start);
      continue;
    }
    const int32_t last = std::min(a.front().last(), b.front().last());
    const int64_t step = std::min(std::lcm<int64_t>(a.front().step, b.front().step), kMaxLength);
    row.add_run(
        {start, static_cast<int32_t>((last - start) / step + 1), static_cast<int32_t>(step)});
    a.take_below(last + 1);
    b.take_below(last + 1);
  }
}

Pattern combine(std::string_view who, const Pattern& a, const Pattern& b,
                void (*write)(RowCursor, RowCursor, RunWriter&)) {
  const Dims a_heads = leading_dims(a.shape(), 2);
  const Dims b_heads = leading_dims(b.shape(), 2);
  const std::optional<Dims> heads = broadcast_shapes(a_heads, b_heads);
  if (!heads || a.num_queries() != b.num_queries() || a.num_keys() != b.num_keys()) {
    fail(who, "the shapes are ", a.shape(), " and ", b.shape(),
         ", but the last two sizes must be equal, and the others must broadcast");
  }
  const BroadcastIndex a_head(a_heads, *heads);
  const BroadcastIndex b_head(b_heads, *heads);
  const auto make_row = [&](int64_t head, int64_t query, RunWriter& row) {
    write(RowCursor(a.row(a_head(head), query)), RowCursor(b.row(b_head(head), query)), row);
  };
  return build_pattern(who, *heads + Dims{a.num_queries(), a.num_keys()},
                       {.entries = static_cast<double>(a.runs().size() + b.runs().size())},
                       make_row);
}

}  // namespace

Pattern Pattern::operator|(const Pattern& other) const {
  return combine("Pattern | Pattern", *this, other, write_union);
}

Pattern Pattern::operator&(const Pattern& other) const {
  return combine("Pattern & Pattern", *this, other, write_intersection);
}

Pattern Pattern::stack(std::span<const Pattern> patterns) {
  constexpr std::string_view kWho = "Pattern.stack";
  if (patterns.empty()) fail(kWho, "patterns is empty, but must hold at least one");
  const Dims& shape = patterns[0].shape();
  double runs = 0;
  for (size_t index = 0; index < patterns.size(); ++index) {
    if (patterns[index].shape() != shape) {
      fail(kWho, "patterns[", index, "] is ", patterns[index].shape(), ", but patterns[0] is ",
           shape);
    }
    runs += static_cast<double>(patterns[index].runs().shape()[0]);
  }
  const int64_t heads_each = patterns[0].num_heads();
  const auto make_row = [&](int64_t head, int64_t query, RunWriter& row) {
    for (const KeyRun& run : patterns[head / heads_each].row(head % heads_each, query)) {
      row.add_run(run);
    }
  };
  return build_pattern(kWho, Dims{std::ssize(patterns)} + shape, {.entries = runs, .runs = runs},
                       make_row);
}

}  // namespace oarlock
