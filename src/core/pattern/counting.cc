// Counting and comparing formulas by inclusion and exclusion. A union may break into far more runs
// than its operands have, but an intersection never does.
#include <algorithm>
#include <atomic>
#include <map>
#include <utility>

#include "base/parallel.h"
#include "core/pattern/formula.h"
#include "core/pattern/merge.h"
#include "core/pattern/row_reader.h"

namespace oarlock {
namespace {

constexpr size_t kMostTerms = 256;
// A term costs about as much, in each row, as writing this many runs.
constexpr double kRunsPerTerm = 3;
constexpr double kCountingCyclesPerRun = 40;
constexpr int64_t kRowsPerCount = 1024;

/// A set as a sum of intersections of rules: the factor of each, by a bit for each of its rules.
using Terms = std::map<uint64_t, int64_t>;

class Expander {
 public:
  /// Nothing, if there would be too many terms.
  std::optional<Terms> expand(const Formula& formula) {
    if (formula.kind == Formula::Kind::kRule) return expand_rule(formula);
    std::optional<Terms> terms = expand(*formula.operands[0]);
    for (size_t next = 1; terms && next < formula.operands.size(); ++next) {
      const std::optional<Terms> others = expand(*formula.operands[next]);
      terms = others ? combined(formula.kind, *terms, *others) : std::nullopt;
    }
    return terms;
  }

  /// The rules of a term, with the one that has most runs last.
  [[nodiscard]] std::vector<FormulaPtr> rules_of(uint64_t bits) const {
    std::vector<FormulaPtr> rules;
    for (size_t bit = 0; bit < rules_.size(); ++bit) {
      // The caller's formula owns them.
      if ((bits >> bit & 1) != 0) rules.emplace_back(FormulaPtr(), rules_[bit]);
    }
    std::ranges::stable_sort(rules, {}, [](const FormulaPtr& rule) { return rule->load.runs; });
    return rules;
  }

 private:
  static bool are_same(const Formula& a, const Formula& b) {
    if (&a == &b) return true;
    if (a.held_runs != b.held_runs || a.load.reach != b.load.reach) return false;
    std::vector<int64_t> a_words;
    std::vector<int64_t> b_words;
    a.rule->encode(a_words);
    b.rule->encode(b_words);
    return a_words == b_words;
  }

  static std::optional<Terms> combined(Formula::Kind kind, const Terms& a, const Terms& b) {
    const bool is_union = kind == Formula::Kind::kUnion;
    Terms terms = is_union ? a : Terms();
    for (const auto& [b_bits, b_factor] : b) {
      if (is_union) terms[b_bits] += b_factor;
      for (const auto& [a_bits, a_factor] : a) {
        terms[a_bits | b_bits] += (is_union ? -1 : 1) * a_factor * b_factor;
      }
    }
    std::erase_if(terms, [](const auto& term) { return term.second == 0; });
    return terms.size() <= kMostTerms ? std::optional(std::move(terms)) : std::nullopt;
  }

  std::optional<Terms> expand_rule(const Formula& rule) {
    const auto is_same = [&](const Formula* known) { return are_same(*known, rule); };
    const size_t bit = std::ranges::find_if(rules_, is_same) - rules_.begin();
    if (bit == 64) return {};
    if (bit == rules_.size()) rules_.push_back(&rule);
    return Terms{{uint64_t{1} << bit, 1}};
  }

  std::vector<const Formula*> rules_;
};

/// How many of the row's keys are in `wanted`.
int64_t count_within(RowRule::Row row, KeyRun wanted) {
  const std::span<const KeyRun> runs = runs_between(row.runs, wanted.start, wanted.last() + 1);
  if (runs.size() > 2 && wanted.step == 1 && row.pairs_before != nullptr) {
    const int64_t* before = row.pairs_before + (runs.data() - row.runs.data());
    return common_keys(runs.front(), wanted).count + (before[runs.size() - 1] - before[1]) +
           common_keys(runs.back(), wanted).count;
  }
  int64_t count = 0;
  for (const KeyRun& run : runs) {
    count += common_keys(run, wanted).count;
  }
  return count;
}

/// The pairs of `formula` that are also those of `filter`, if that is not null.
int64_t count_by_rows(const Formula& formula, const RowRule* filter, int64_t queries) {
  const int threads =
      threads_for(static_cast<double>(queries) * formula.load.runs * kCountingCyclesPerRun);
  std::atomic<int64_t> total{0};
  parallel_parts(queries, kRowsPerCount, threads, [&](int64_t first, int64_t end) {
    Evaluator evaluator;
    std::vector<KeyRun> room;
    std::vector<KeyRun> filter_room;
    int64_t count = 0;
    for (int64_t query = first; query < end; ++query) {
      const std::span<const KeyRun> runs = evaluator.row(formula, query, {}, room);
      if (filter == nullptr) {
        count += count_keys(runs);
        continue;
      }
      if (runs.empty()) continue;
      const RowRule::Row allowed =
          filter->row_within(query, {runs.front().start, runs.back().last() + 1}, filter_room);
      for (const KeyRun& run : runs) {
        count += count_within(allowed, run);
      }
    }
    total += count;
  });
  return total;
}

int64_t count_intersection(std::span<const FormulaPtr> rules, int64_t queries) {
  if (rules.size() == 1) return count_pairs(*rules[0], queries);
  const FormulaPtr others =
      join_formulas(Formula::Kind::kIntersection, rules.first(rules.size() - 1));
  return count_by_rows(*others, rules.back()->rule.get(), queries);
}

}  // namespace

int64_t count_pairs(const Formula& formula, int64_t queries) {
  if (formula.kind == Formula::Kind::kRule) {
    const std::optional<int64_t> known = formula.rule->pairs();
    return known ? *known : count_by_rows(formula, nullptr, queries);
  }
  Expander expander;
  const std::optional<Terms> terms = expander.expand(formula);
  const double runs = formula.load.runs + kRunsPerTerm * static_cast<double>(formula.rules);
  if (!terms || static_cast<double>(terms->size()) * kRunsPerTerm > runs) {
    return count_by_rows(formula, nullptr, queries);
  }
  // The total fits, though the sum may wrap around on the way.
  uint64_t total = 0;
  for (const auto& [bits, factor] : *terms) {
    total += static_cast<uint64_t>(factor) *
             static_cast<uint64_t>(count_intersection(expander.rules_of(bits), queries));
  }
  return static_cast<int64_t>(total);
}

bool are_equivalent(const Formula& a, const Formula& b) {
  if (&a == &b) return true;
  Expander expander;
  const std::optional<Terms> terms = expander.expand(a);
  return terms && terms == expander.expand(b);
}

}  // namespace oarlock
