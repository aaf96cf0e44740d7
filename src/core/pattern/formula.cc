#include "core/pattern/formula.h"

#include <algorithm>
#include <utility>

namespace oarlock {
namespace {

/// Leaves out a repeat, and makes one rule of two where it can.
void add_operand(Formula& joined, const FormulaPtr& operand) {
  const bool may_unite = joined.kind == Formula::Kind::kUnion && operand->rule != nullptr;
  for (FormulaPtr& earlier : joined.operands) {
    if (earlier == operand) return;
    if (!may_unite || earlier->rule == nullptr) continue;
    if (std::unique_ptr<RowRule> both = earlier->rule->united(*operand->rule)) {
      earlier = formula_of(std::move(both));
      return;
    }
  }
  joined.operands.push_back(operand);
}

RowLoad load_of(const Formula& joined) {
  const bool is_union = joined.kind == Formula::Kind::kUnion;
  RowLoad load{.runs = 0, .spaced = 0, .reach = joined.operands[0]->load.reach};
  for (const FormulaPtr& operand : joined.operands) {
    const double reach = operand->load.reach;
    load.reach = is_union ? std::max(load.reach, reach) : std::min(load.reach, reach);
  }
  double most_spaced = 0;
  for (const FormulaPtr& operand : joined.operands) {
    const RowLoad& own = operand->load;
    const double share = own.reach > load.reach ? load.reach / own.reach : 1;
    load.runs += own.runs * share;
    load.spaced += own.spaced * share;
    most_spaced = std::max(most_spaced, own.spaced * share);
  }
  if (is_union) load.runs += load.spaced - most_spaced;
  return load;
}

}  // namespace

FormulaPtr formula_of(std::unique_ptr<const RowRule> rule) {
  auto formula = std::make_shared<Formula>();
  formula->load = rule->load();
  formula->held_runs = rule->held_runs();
  formula->rule = std::move(rule);
  return formula;
}

FormulaPtr join_formulas(Formula::Kind kind, std::span<const FormulaPtr> operands) {
  auto joined = std::make_shared<Formula>();
  joined->kind = kind;
  for (const FormulaPtr& operand : operands) {
    if (operand->kind != kind) {
      add_operand(*joined, operand);
    } else if (joined->operands.empty()) {
      joined->operands = operand->operands;
    } else {
      for (const FormulaPtr& inner : operand->operands) {
        add_operand(*joined, inner);
      }
    }
  }
  if (joined->operands.size() == 1) return joined->operands[0];

  // In a union, runs without gaps go first, since they swallow the others.
  std::ranges::stable_sort(joined->operands, {}, [kind](const FormulaPtr& operand) {
    return operand->load.runs + (kind == Formula::Kind::kUnion ? operand->load.spaced : 0);
  });
  joined->load = load_of(*joined);
  joined->rules = 0;
  for (const FormulaPtr& operand : joined->operands) {
    joined->rules += operand->rules;
    joined->held_runs += operand->held_runs;
    joined->depth = std::max(joined->depth, operand->depth + 1);
  }
  return joined;
}

}  // namespace oarlock
