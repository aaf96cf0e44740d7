#include "core/pattern/storage.h"

#include <algorithm>

#include "base/message.h"
#include "core/layout.h"
#include "core/pattern/formula.h"
#include "core/pattern/row_reader.h"
#include "core/pattern/rules.h"

namespace oarlock {
namespace {

// In cells of the mask.
constexpr double kSmallHead = 1 << 16;
constexpr double kSmallPattern = 1 << 22;

// A formula, its rule, and the pointers to them.
constexpr double kBytesPerFormula = 256;

RowMaker rows_of(const std::vector<FormulaPtr>& formulas) {
  return [&formulas, evaluator = Evaluator(), room = std::vector<KeyRun>()](
             int64_t head, int64_t query, RunWriter& row) mutable {
    row.copy_row(evaluator.row(*formulas[head], query, {}, room));
  };
}

double guess_runs(const std::vector<FormulaPtr>& formulas, int64_t queries) {
  double runs = 0;
  for (const FormulaPtr& formula : formulas) {
    runs += formula->load.runs * static_cast<double>(queries);
  }
  return runs;
}

}  // namespace

PatternStorage::PatternStorage(const Dims& shape)
    : shape(shape),
      heads(element_count(leading_dims(shape, 2))),
      queries(shape[shape.size() - 2]),
      keys(shape[shape.size() - 1]) {}

PatternStorage::PatternStorage(const Dims& shape, RunTable table) : PatternStorage(shape) {
  table_.store(&given_table_.emplace(std::move(table)), std::memory_order_relaxed);
}

PatternStorage::PatternStorage(const Dims& shape, std::vector<FormulaPtr> formulas)
    : PatternStorage(shape) {
  this->formulas = std::move(formulas);
}

const RunTable& PatternStorage::list_runs() const {
  const RunTable& listed = plans.find_or_make<RunTable>({"runs", {}}, [this] {
    const double runs = estimate_runs();
    return allocating_for(concat("listing the runs of a Pattern of ", shape), [&] {
      return build_table(heads, queries, {.entries = runs, .runs = runs}, rows_of(formulas));
    });
  });
  table_ = &listed;
  return listed;
}

void PatternStorage::list_if_light() const {
  const double rows = static_cast<double>(heads) * static_cast<double>(queries);
  if (table_ == nullptr && estimate_runs() <= kLightRunsPerRow * rows) list_runs();
}

double PatternStorage::estimate_runs() const {
  if (const RunTable* listed = table_) return static_cast<double>(listed->runs.shape()[0]);
  if (estimated_runs_ < 0) {
    const bool can_sample = std::ranges::none_of(
        formulas, [](const FormulaPtr& formula) { return formula->load.runs > kHugeRowRuns; });
    estimated_runs_ =
        can_sample ? sample_runs(heads, queries, rows_of(formulas)) : guess_runs(formulas, queries);
  }
  return estimated_runs_;
}

int64_t PatternStorage::nnz() const {
  if (const int64_t known = nnz_; known >= 0) return known;
  const RunTable* listed = table_;
  int64_t most = 0;
  for (int64_t head = 0; head < heads && queries > 0; ++head) {
    if (listed != nullptr) {
      most = std::max(most, count_keys(listed->rows(head * queries, queries)));
    } else if (head == 0 || formulas[head] != formulas[head - 1]) {
      most = std::max(most, count_pairs(*formulas[head], queries));
    }
  }
  nnz_ = most;
  return most;
}

const std::vector<int64_t>& pairs_before_runs(const PatternStorage& pattern) {
  return pattern.plans.find_or_make<std::vector<int64_t>>(
      {"places", {}}, [&] { return pairs_before(pattern.table().all()); });
}

void check_pattern_shape(std::string_view who, const Dims& shape) {
  if (shape.size() < 2 || shape.size() > kMaxPatternRank) {
    fail(who, "the shape is ", shape, ", but must be [Lq, Lk], [H, Lq, Lk] or [B, H, Lq, Lk]");
  }
  for (const int64_t size : shape) {
    if (size < 0 || size > kMaxLength) {
      fail(who, "the shape is ", shape, ", but each size must be from 0 to ", kMaxLength);
    }
  }
}

bool is_small_pattern(const Dims& shape) {
  const double cells = static_cast<double>(shape[shape.size() - 2]) *
                       static_cast<double>(std::max<int64_t>(shape[shape.size() - 1], 1));
  return cells <= kSmallHead ||
         cells * static_cast<double>(element_count(leading_dims(shape, 2))) <= kSmallPattern;
}

Pattern build_pattern(std::string_view who, const Dims& shape, BuildEstimate estimate,
                      const RowMaker& make_row) {
  check_pattern_shape(who, shape);
  return allocating_for(who, [&] {
    const int64_t heads = element_count(leading_dims(shape, 2));
    return PatternStorage::wrap(std::make_shared<const PatternStorage>(
        shape, build_table(heads, shape[shape.size() - 2], estimate, make_row)));
  });
}

Pattern define_pattern(std::string_view who, const Dims& shape,
                       const std::function<FormulaPtr(int64_t head)>& make_formula) {
  check_pattern_shape(who, shape);
  const int64_t heads = element_count(leading_dims(shape, 2));
  const int64_t queries = shape[shape.size() - 2];
  std::vector<FormulaPtr> formulas;
  allocating_for(who, [&] {
    if (queries == 0) return;
    require_room(static_cast<double>(heads) * kBytesPerFormula);
    for (int64_t head = 0; head < heads; ++head) {
      formulas.push_back(make_formula(head));
    }
  });
  if (is_small_pattern(shape)) {
    const double runs = guess_runs(formulas, queries);
    return build_pattern(who, shape, {.entries = runs, .runs = runs}, rows_of(formulas));
  }
  return PatternStorage::wrap(std::make_shared<const PatternStorage>(shape, std::move(formulas)));
}

Pattern listed_pattern(std::string_view who, const Pattern& pattern) {
  const PatternStorage& storage = PatternStorage::of(pattern);
  if (storage.formulas.empty()) return pattern;
  const double runs = allocating_for(who, [&] { return storage.estimate_runs(); });
  return build_pattern(who, storage.shape, {.entries = runs, .runs = runs},
                       rows_of(storage.formulas));
}

std::vector<FormulaPtr> formulas_of(const Pattern& pattern) {
  const PatternStorage& storage = PatternStorage::of(pattern);
  std::vector<FormulaPtr> formulas = storage.formulas;
  for (int64_t head = std::ssize(formulas); head < storage.heads; ++head) {
    formulas.push_back(listed_rows(storage.table(), head * storage.queries, storage.queries, 1));
  }
  return formulas;
}

}  // namespace oarlock
