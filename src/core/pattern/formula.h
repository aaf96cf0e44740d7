// One head of a pattern, as unions and intersections of rules. It takes no memory for each row, so
// a large step on the way to a small pattern costs nothing.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "oarlock/pattern.h"

namespace oarlock {

/// A guess at a typical row. It decides the order of the work, and never a result.
struct RowLoad {
  double runs = 1;
  /// The keys that are in runs with gaps. Where two such runs overlap, they break into many.
  double spaced = 0;
  /// The length of the stretch of keys that the row lies in.
  double reach = 0;
};

/// The keys from `first` up to, and without, `end`.
struct KeyBounds {
  int64_t first = 0;
  int64_t end = kMaxLength;
};

/// Gives any row of a head at once.
class RowRule {
 public:
  struct Row {
    /// As a RunWriter would write them.
    std::span<const KeyRun> runs;
    /// Optional. The difference of two entries is the number of keys in the runs between them.
    const int64_t* pairs_before = nullptr;
  };

  virtual ~RowRule() = default;

  /// The runs lie in the rule's own memory, or are all that is in `room`.
  [[nodiscard]] virtual Row row(int64_t query, std::vector<KeyRun>& room) const = 0;
  /// The same, but it may leave out keys that are not within `bounds`.
  [[nodiscard]] virtual Row row_within(int64_t query, KeyBounds /*bounds*/,
                                       std::vector<KeyRun>& room) const {
    return row(query, room);
  }
  [[nodiscard]] virtual RowLoad load() const = 0;
  /// Appends the numbers that define it, which decode_rule reads.
  virtual void encode(std::vector<int64_t>& words) const = 0;

  /// The number of pairs, if that is known without a look at each row.
  [[nodiscard]] virtual std::optional<int64_t> pairs() const { return {}; }
  /// One rule with the pairs of both, if there is one.
  [[nodiscard]] virtual std::unique_ptr<RowRule> united(const RowRule&) const { return nullptr; }
  /// The runs of a table that it keeps alive.
  [[nodiscard]] virtual int64_t held_runs() const { return 0; }
};

struct Formula;
using FormulaPtr = std::shared_ptr<const Formula>;

struct Formula {
  /// The numbers are stored.
  enum class Kind { kRule = 0, kUnion = 1, kIntersection = 2 };

  Kind kind = Kind::kRule;
  std::unique_ptr<const RowRule> rule;
  /// None is of this one's kind, and the cheapest comes first.
  std::vector<FormulaPtr> operands;

  RowLoad load;
  /// A rule that it reaches in several ways counts each time.
  int64_t rules = 1;
  int64_t held_runs = 0;
  int depth = 0;
};

/// Past these a formula becomes a table, which bounds the stack and the time that a row takes.
inline constexpr int64_t kMostRules = 4096;
inline constexpr int kMostFormulaDepth = 128;

FormulaPtr formula_of(std::unique_ptr<const RowRule> rule);

/// The union or intersection of one or more formulas.
FormulaPtr join_formulas(Formula::Kind kind, std::span<const FormulaPtr> operands);

int64_t count_pairs(const Formula& formula, int64_t queries);

/// Whether the laws of sets alone make the two equal. If not, they may still be.
bool are_equivalent(const Formula& a, const Formula& b);

}  // namespace oarlock
