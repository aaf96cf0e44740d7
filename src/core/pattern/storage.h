// What a Pattern holds: a table of its runs, or a formula for each head that gives them on demand.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "core/pattern/run_table.h"
#include "core/plan_cache.h"
#include "oarlock/pattern.h"

namespace oarlock {

/// [B, H, Lq, Lk] is the most.
inline constexpr int kMaxPatternRank = 4;

/// With no more runs in a row, a table is about as large as the plan that is made from it.
inline constexpr double kLightRunsPerRow = 8;

struct Formula;
using FormulaPtr = std::shared_ptr<const Formula>;

struct detail::PatternStorage {
  PatternStorage(const Dims& shape, RunTable table);
  PatternStorage(const Dims& shape, std::vector<FormulaPtr> formulas);

  static const PatternStorage& of(const Pattern& pattern) { return *pattern.storage_; }
  static Pattern wrap(std::shared_ptr<const PatternStorage> storage) {
    return Pattern(std::move(storage));
  }

  /// Lists the formulas' runs on first use, and throws MemoryError if they are too many. A
  /// RowReader needs no such list.
  [[nodiscard]] const RunTable& table() const {
    const RunTable* listed = table_;
    return listed != nullptr ? *listed : list_runs();
  }
  /// Makes the table, unless it would have many runs in a row.
  void list_if_light() const;
  /// The table, if it has been made.
  [[nodiscard]] const RunTable* table_if_listed() const { return table_; }
  /// The table's. Rows count through all the heads.
  [[nodiscard]] std::span<const KeyRun> row(int64_t index) const { return table().row(index); }

  /// Exact if the table has been made.
  [[nodiscard]] double estimate_runs() const;
  [[nodiscard]] int64_t nnz() const;

  Dims shape;
  int64_t heads;
  int64_t queries;
  int64_t keys;
  /// Empty if the pattern was made as a table.
  std::vector<FormulaPtr> formulas;

 private:
  explicit PatternStorage(const Dims& shape);
  const RunTable& list_runs() const;

  std::optional<RunTable> given_table_;
  mutable std::atomic<const RunTable*> table_{nullptr};
  // Negative until they are known. Threads that race to find one find the same.
  mutable std::atomic<double> estimated_runs_{-1};
  mutable std::atomic<int64_t> nnz_{-1};

 public:
  /// Last, so that plans go before what they were made from.
  mutable PlanCache plans;
};

using detail::PatternStorage;

/// For each of the pattern's runs, and for their end, the pairs before it. It is made on first use.
const std::vector<int64_t>& pairs_before_runs(const PatternStorage& pattern);

/// Throws unless a pattern may have this shape.
void check_pattern_shape(std::string_view who, const Dims& shape);

/// Whether a table of this shape is sure to be cheap, or to cost no more than a formula a head.
bool is_small_pattern(const Dims& shape);

/// As a table.
Pattern build_pattern(std::string_view who, const Dims& shape, BuildEstimate estimate,
                      const RowMaker& make_row);

/// As formulas, unless it is small.
Pattern define_pattern(std::string_view who, const Dims& shape,
                       const std::function<FormulaPtr(int64_t head)>& make_formula);

/// The same pairs as a table, which keeps no formula alive.
Pattern listed_pattern(std::string_view who, const Pattern& pattern);

/// One for each head, however the pattern was made.
std::vector<FormulaPtr> formulas_of(const Pattern& pattern);

}  // namespace oarlock
