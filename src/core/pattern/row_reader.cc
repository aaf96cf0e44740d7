#include "core/pattern/row_reader.h"

#include <algorithm>

#include "core/pattern/formula.h"
#include "core/pattern/merge.h"

namespace oarlock {
namespace {

// Asking an operand for one more stretch of keys costs about as much as merging this many runs.
constexpr double kRunsPerStretch = 8;
// A few keys that happen to make a run may be far apart.
constexpr int32_t kMostLoneKeys = 4;

/// Where an operand can still take keys from `runs`.
void find_kept(std::span<const KeyRun> runs, const RowLoad& operand,
               std::vector<KeyBounds>& undecided) {
  if (static_cast<double>(runs.size()) * kRunsPerStretch > operand.runs) {
    undecided.push_back({runs.front().start, runs.back().last() + 1});
    return;
  }
  for (KeyRun run : runs) {
    const int32_t together = run.step > 1 && run.count <= kMostLoneKeys ? 1 : run.count;
    while (run.count > 0) {
      const KeyRun stretch = take_front(run, together);
      undecided.push_back({stretch.start, stretch.last() + 1});
    }
  }
}

/// Where an operand can still add keys to `runs`.
void find_missing(std::span<const KeyRun> runs, const RowLoad& operand, KeyBounds bounds,
                  std::vector<KeyBounds>& undecided) {
  for (const KeyRun& run : operand.runs > kRunsPerStretch ? runs : runs.first(0)) {
    if (run.step > 1 || run.count * operand.runs <= kRunsPerStretch * operand.reach) continue;
    undecided.push_back({bounds.first, run.start});
    bounds.first = run.last() + 1;
  }
  undecided.push_back(bounds);
}

}  // namespace

std::span<const KeyRun> Evaluator::row(const Formula& formula, int64_t query, KeyBounds bounds,
                                       std::vector<KeyRun>& room) {
  if (formula.rule != nullptr && bounds.first == 0 && bounds.end == kMaxLength) {
    return formula.rule->row(query, room).runs;
  }
  if (formula.load.runs > kHugeRowRuns) {
    // The operands, the result and a vector's spare room.
    constexpr double kCopies = 4;
    const auto width = static_cast<double>(bounds.end - bounds.first);
    require_room(std::min(formula.load.runs, width) * kCopies * sizeof(KeyRun));
  }
  if (std::ssize(scratch_) <= formula.depth) scratch_.resize(formula.depth + 1);
  query_ = query;
  return evaluate(formula, bounds, room);
}

std::span<const KeyRun> Evaluator::evaluate(const Formula& formula, KeyBounds bounds,
                                            std::vector<KeyRun>& room) {
  if (formula.kind == Formula::Kind::kRule) return evaluate_rule(formula, bounds, room);
  const bool is_union = formula.kind == Formula::Kind::kUnion;
  Scratch& scratch = scratch_[formula.depth];
  std::span<const KeyRun> runs = evaluate(*formula.operands[0], bounds, room);
  for (const FormulaPtr& operand : std::span(formula.operands).subspan(1)) {
    scratch.undecided.clear();
    if (is_union) {
      find_missing(runs, operand->load, bounds, scratch.undecided);
    } else if (runs.empty()) {
      break;
    } else if (runs.size() == 1 && runs[0].step == 1) {
      runs = evaluate(*operand, {runs[0].start, runs[0].last() + 1}, room);
      continue;
    } else {
      find_kept(runs, operand->load, scratch.undecided);
    }
    const std::span<const KeyRun> others = evaluate_undecided(*operand, scratch);
    if (is_union && others.empty()) continue;

    scratch.result.clear();
    RunWriter result(scratch.result);
    (is_union ? write_union : write_intersection)(runs, others, result);
    result.end_row();
    room.swap(scratch.result);
    runs = room;
  }
  return runs;
}

std::span<const KeyRun> Evaluator::evaluate_rule(const Formula& formula, KeyBounds bounds,
                                                 std::vector<KeyRun>& room) {
  const std::span<const KeyRun> runs = formula.rule->row_within(query_, bounds, room).runs;
  if (runs.empty() || (runs.front().start >= bounds.first && runs.back().last() < bounds.end)) {
    return runs;
  }
  std::vector<KeyRun>& clipped = scratch_[0].result;
  clipped.clear();
  RunWriter writer(clipped);
  const std::span<const KeyRun> met = runs_between(runs, bounds.first, bounds.end);
  for (const KeyRun& run : met) {
    const bool is_inner = &run != &met.front() && &run != &met.back();
    writer.add_run(is_inner ? run : clip(run, bounds.first, bounds.end));
  }
  writer.end_row();
  room.swap(clipped);
  return room;
}

std::span<const KeyRun> Evaluator::evaluate_undecided(const Formula& operand, Scratch& scratch) {
  if (scratch.undecided.size() == 1) return evaluate(operand, scratch.undecided[0], scratch.piece);
  scratch.operand.clear();
  RunWriter writer(scratch.operand);
  for (const KeyBounds bounds : scratch.undecided) {
    for (const KeyRun& run : evaluate(operand, bounds, scratch.piece)) {
      writer.add_run(run);
    }
  }
  writer.end_row();
  return scratch.operand;
}

}  // namespace oarlock
