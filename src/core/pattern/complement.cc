#include "core/pattern/complement.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/pattern/merge.h"
#include "core/pattern/rules.h"

namespace oarlock {
namespace {

class ComplementRule final : public RowRule {
 public:
  ComplementRule(Extent shape, FormulaPtr inner) : shape_(shape), inner_(std::move(inner)) {}

  [[nodiscard]] const FormulaPtr& inner() const { return inner_; }

  Row row(int64_t query, std::vector<KeyRun>& room) const override {
    return row_within(query, {}, room);
  }

  /// A long run with gaps has as many in its complement, so only those wanted are written.
  Row row_within(int64_t query, KeyBounds bounds, std::vector<KeyRun>& room) const override {
    const int64_t end = std::min(bounds.end, shape_.keys);
    std::vector<KeyRun> inner_room;
    const std::span<const KeyRun> taken = inner_->rule->row(query, inner_room).runs;
    room.clear();
    RunWriter writer(room);
    int64_t next = bounds.first;
    for (const KeyRun& whole : runs_between(taken, bounds.first, end)) {
      const KeyRun run = clip(whole, bounds.first, end);
      if (run.count == 0) continue;
      writer.add_range(next, run.start);
      if (run.step == 2) writer.add_run({run.start + 1, run.count - 1, 2});
      for (int64_t key = run.start; run.step > 2 && key < run.last(); key += run.step) {
        writer.add_range(key + 1, key + run.step);
      }
      next = run.last() + 1;
    }
    writer.add_range(next, end);
    writer.end_row();
    return {room};
  }

  [[nodiscard]] RowLoad load() const override {
    const RowLoad& own = inner_->load;
    return {own.runs + own.spaced + 1, own.spaced, static_cast<double>(shape_.keys)};
  }

  void encode(std::vector<int64_t>& words) const override {
    words.push_back(kComplementRule);
    inner_->rule->encode(words);
  }

  [[nodiscard]] std::optional<int64_t> pairs() const override {
    return shape_.queries * shape_.keys - count_pairs(*inner_, shape_.queries);
  }

  [[nodiscard]] int64_t held_runs() const override { return inner_->held_runs; }

 private:
  Extent shape_;
  FormulaPtr inner_;
};

}  // namespace

FormulaPtr complement_of(Extent shape, const FormulaPtr& formula) {
  using enum Formula::Kind;
  if (formula->kind == kRule) {
    const auto* own = dynamic_cast<const ComplementRule*>(formula->rule.get());
    return own != nullptr ? own->inner()
                          : formula_of(std::make_unique<ComplementRule>(shape, formula));
  }
  std::vector<FormulaPtr> operands;
  operands.reserve(formula->operands.size());
  for (const FormulaPtr& operand : formula->operands) {
    operands.push_back(complement_of(shape, operand));
  }
  return join_formulas(formula->kind == kUnion ? kIntersection : kUnion, operands);
}

}  // namespace oarlock
