// Patterns from other patterns.
#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "base/message.h"
#include "core/layout.h"
#include "core/pattern/complement.h"
#include "core/pattern/formula.h"
#include "core/pattern/merge.h"
#include "core/pattern/storage.h"

namespace oarlock {
namespace {

// A row of a formula with this many rules is slow enough to work out that a table may be better.
constexpr int64_t kManyRules = 16;
constexpr int64_t kManyHeads = 256;

/// The most that any head's formula has.
struct FormulaSize {
  explicit FormulaSize(const Pattern& pattern) {
    for (const FormulaPtr& formula : PatternStorage::of(pattern).formulas) {
      rules = std::max(rules, formula->rules);
      held_runs = std::max(held_runs, formula->held_runs);
      depth = std::max(depth, formula->depth);
    }
  }

  int64_t rules = 1;
  int64_t held_runs = 0;
  int depth = 0;
};

bool is_table(const Pattern& pattern) {
  return PatternStorage::of(pattern).formulas.empty();
}

/// Whether `joined` should become a table, so that a loop of operations piles up no operands.
bool is_better_listed(const Pattern& joined, const Pattern& a, const Pattern& b) {
  const FormulaSize size(joined);
  if (size.rules > kMostRules || size.depth > kMostFormulaDepth) return true;
  // An estimate takes time, so a growing formula has one only when it has doubled.
  const auto before = static_cast<uint64_t>(std::max(FormulaSize(a).rules, FormulaSize(b).rules));
  const bool has_doubled =
      size.rules >= std::max(kManyRules, static_cast<int64_t>(2 * std::bit_floor(before)));
  if (!has_doubled && !is_table(a) && !is_table(b)) return false;
  // A rule costs nothing to keep, so a table does not grow by one. Two tables may as well be one.
  const double tables = is_table(a) && is_table(b) ? 2 : 1;
  const double allowed = std::max(kLightRunsPerRow * static_cast<double>(joined.num_queries()),
                                  tables * static_cast<double>(size.held_runs));
  return PatternStorage::of(joined).estimate_runs() <=
         allowed * static_cast<double>(joined.num_heads());
}

Pattern combine(std::string_view who, const Pattern& a, const Pattern& b, Formula::Kind kind) {
  const Dims a_heads = leading_dims(a.shape(), 2);
  const Dims b_heads = leading_dims(b.shape(), 2);
  const std::optional<Dims> heads = broadcast_shapes(a_heads, b_heads);
  if (!heads || a.num_queries() != b.num_queries() || a.num_keys() != b.num_keys()) {
    fail(who, "the shapes are ", a.shape(), " and ", b.shape(),
         ", but the last two sizes must be equal, and the others must broadcast");
  }
  const Dims shape = *heads + Dims{a.num_queries(), a.num_keys()};
  const BroadcastIndex a_head(a_heads, *heads);
  const BroadcastIndex b_head(b_heads, *heads);

  if (is_small_pattern(shape) && is_table(a) && is_table(b)) {
    const auto write = kind == Formula::Kind::kUnion ? write_union : write_intersection;
    const auto make_row = [&](int64_t head, int64_t query, RunWriter& row) {
      write(a.row(a_head(head), query), b.row(b_head(head), query), row);
    };
    // Broadcasting can make a pattern that is far larger than its operands.
    const int64_t count = element_count(*heads);
    const bool grows = count > kManyHeads && count > std::max(a.num_heads(), b.num_heads());
    const double runs = grows ? sample_runs(count, a.num_queries(), make_row) : 0;
    const auto entries = static_cast<double>(a.runs().size() + b.runs().size());
    return build_pattern(who, shape, {.entries = entries + runs, .runs = runs}, make_row);
  }
  const std::vector<FormulaPtr> a_formulas = formulas_of(a);
  const std::vector<FormulaPtr> b_formulas = formulas_of(b);
  const Pattern joined = define_pattern(who, shape, [&](int64_t head) {
    return join_formulas(kind, std::array{a_formulas[a_head(head)], b_formulas[b_head(head)]});
  });
  return is_better_listed(joined, a, b) ? listed_pattern(who, joined) : joined;
}

Pattern complement(std::string_view who, const Pattern& pattern) {
  const std::vector<FormulaPtr> formulas = formulas_of(pattern);
  return define_pattern(who, pattern.shape(), [&](int64_t head) {
    return complement_of({pattern.num_queries(), pattern.num_keys()}, formulas[head]);
  });
}

}  // namespace

Pattern Pattern::operator|(const Pattern& other) const {
  return combine("Pattern | Pattern", *this, other, Formula::Kind::kUnion);
}

Pattern Pattern::operator&(const Pattern& other) const {
  return combine("Pattern & Pattern", *this, other, Formula::Kind::kIntersection);
}

Pattern Pattern::operator-(const Pattern& other) const {
  constexpr std::string_view kWho = "Pattern - Pattern";
  return combine(kWho, *this, complement(kWho, other), Formula::Kind::kIntersection);
}

Pattern Pattern::operator~() const {
  return complement("~Pattern", *this);
}

Pattern Pattern::stack(std::span<const Pattern> patterns) {
  constexpr std::string_view kWho = "Pattern.stack";
  if (patterns.empty()) fail(kWho, "patterns is empty, but must hold at least one");
  const Dims& each = patterns[0].shape();
  for (size_t index = 0; index < patterns.size(); ++index) {
    if (patterns[index].shape() != each) {
      fail(kWho, "patterns[", index, "] is ", patterns[index].shape(), ", but patterns[0] is ",
           each);
    }
  }
  const Dims shape = Dims{std::ssize(patterns)} + each;
  const int64_t heads_each = patterns[0].num_heads();

  if (!std::ranges::all_of(patterns, is_table)) {
    std::vector<FormulaPtr> formulas;
    return define_pattern(kWho, shape, [&](int64_t head) {
      if (head % heads_each == 0) formulas = formulas_of(patterns[head / heads_each]);
      return formulas[head % heads_each];
    });
  }
  double runs = 0;
  for (const Pattern& pattern : patterns) {
    runs += PatternStorage::of(pattern).estimate_runs();
  }
  const auto make_row = [&](int64_t head, int64_t query, RunWriter& row) {
    row.copy_row(patterns[head / heads_each].row(head % heads_each, query));
  };
  return build_pattern(kWho, shape, {.entries = runs, .runs = runs}, make_row);
}

}  // namespace oarlock
