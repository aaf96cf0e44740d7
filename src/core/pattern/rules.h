// The rules that formulas are made of. The caller has checked their arguments.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/pattern/formula.h"
#include "core/pattern/run_table.h"

namespace oarlock {

/// The first word of a stored rule.
enum StoredRule : int64_t {
  kWindowRule,
  kGlobalTokensRule,
  kDocumentsRule,
  kListedRule,
  kTopLeftRule,
  kNeighborhoodRule,
  kComplementRule,
};

/// key <= query.
FormulaPtr top_left_rule(Extent shape);

FormulaPtr window_rule(Extent shape, int64_t left, int64_t right, int64_t dilation);

/// `tokens` rise.
FormulaPtr global_tokens_rule(Extent shape, std::vector<int32_t> tokens);

/// Where each document ends.
FormulaPtr documents_rule(std::vector<int64_t> ends);

/// The table's rows from `first` on, each of which serves `repeats` of the queries.
FormulaPtr listed_rows(const RunTable& table, int64_t first, int64_t queries, int64_t repeats);

/// From what RowRule::encode wrote, which is checked. Null if it is no rule of this shape.
FormulaPtr decode_rule(Extent shape, std::span<const int64_t> words);

}  // namespace oarlock
