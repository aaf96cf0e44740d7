// Reading a pattern's rows without listing them all.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/parallel.h"
#include "core/pattern/formula.h"
#include "core/pattern/storage.h"

namespace oarlock {

/// A row with more runs than this is not worked out unless it is asked for.
inline constexpr double kHugeRowRuns = 1 << 22;

/// Works out rows of formulas. Each operand is asked only for the keys that the ones before it have
/// left undecided. Keeps its scratch from one row to the next.
class Evaluator {
 public:
  /// The keys within `bounds`, as a RunWriter would write them. They lie in a rule's own memory, or
  /// are all that is in `room`.
  std::span<const KeyRun> row(const Formula& formula, int64_t query, KeyBounds bounds,
                              std::vector<KeyRun>& room);

 private:
  /// For the formulas of one depth.
  struct Scratch {
    std::vector<KeyBounds> undecided;
    std::vector<KeyRun> piece;
    std::vector<KeyRun> operand;
    std::vector<KeyRun> result;
  };

  std::span<const KeyRun> evaluate(const Formula& formula, KeyBounds bounds,
                                   std::vector<KeyRun>& room);
  std::span<const KeyRun> evaluate_rule(const Formula& formula, KeyBounds bounds,
                                        std::vector<KeyRun>& room);
  std::span<const KeyRun> evaluate_undecided(const Formula& operand, Scratch& scratch);

  int64_t query_ = 0;
  std::vector<Scratch> scratch_;
};

/// Reads from the pattern's table if that has been made, and else from its formulas. A loop over it
/// can be interrupted.
class RowReader {
 public:
  explicit RowReader(const PatternStorage& pattern)
      : pattern_(pattern), table_(pattern.table_if_listed()) {}

  /// It has all the row's keys that are within `bounds`, and may have others. It is valid until the
  /// next call with the same `slot`.
  std::span<const KeyRun> row(int64_t head, int64_t query, size_t slot = 0, KeyBounds bounds = {}) {
    if (++rows_read_ % kRowsPerPoll == 0) stop_if_interrupted();
    if (table_ != nullptr) return table_->row(head * pattern_.queries + query);
    if (slot >= rooms_.size()) rooms_.resize(slot + 1);
    return evaluator_.row(*pattern_.formulas[head], query, bounds, rooms_[slot]);
  }

 private:
  static constexpr uint64_t kRowsPerPoll = 256;

  const PatternStorage& pattern_;
  const RunTable* table_;
  uint64_t rows_read_ = 0;
  Evaluator evaluator_;
  std::vector<std::vector<KeyRun>> rooms_;
};

}  // namespace oarlock
