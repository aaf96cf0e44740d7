// The keys that a pattern uses. The cost follows its runs and the result, not its number of keys.
#include <algorithm>
#include <tuple>
#include <unordered_set>
#include <vector>

#include "base/message.h"
#include "base/parallel.h"
#include "core/pattern/formula.h"
#include "core/pattern/key_sorter.h"
#include "core/pattern/row_reader.h"

namespace oarlock {
namespace {

constexpr int32_t kLeastKeptRun = 4;
constexpr size_t kLeastToTidy = 1 << 16;
constexpr int64_t kRowsPerStep = 1024;

/// Makes `next` part of `run`, if it starts within it or right after, and in step with it.
bool extend(KeyRun& run, const KeyRun& next) {
  const int32_t gap = next.start - run.start;
  if (next.step != run.step || gap < 0 || gap % run.step != 0 || gap / run.step > run.count) {
    return false;
  }
  run.count = std::max(run.count, gap / run.step + next.count);
  return true;
}

/// A union of runs. It drops repeats from time to time, as it grows.
class KeyCollector {
 public:
  explicit KeyCollector(const PatternStorage& pattern) : pattern_(pattern) {}

  void add(std::span<const KeyRun> runs) {
    for (const KeyRun& run : runs) {
      if (has_all_) return;
      if (run.count < kLeastKeptRun) {
        add_keys(run);
        continue;
      }
      if (runs_.empty() || !extend(runs_.back(), run)) runs_.push_back(run);
      has_all_ = runs_.back().count == pattern_.keys;
      if (runs_.size() > most_runs_) tidy_runs();
    }
  }

  void add(const Formula& formula) {
    if (!seen_.insert(&formula).second) return;
    // Its operands have fewer runs than it has.
    if (formula.kind == Formula::Kind::kUnion) {
      for (const FormulaPtr& operand : formula.operands) {
        add(*operand);
      }
      return;
    }
    std::vector<KeyRun> room;
    parallel_parts(pattern_.queries, kRowsPerStep, 1, [&](int64_t first, int64_t end) {
      for (int64_t query = first; query < end && !has_all_; ++query) {
        add(evaluator_.row(formula, query, {}, room));
      }
    });
  }

  Tensor finish() {
    tidy_runs();
    const int64_t most = std::min(count_keys(runs_), pattern_.keys);
    require_room(static_cast<double>(most) * (sizeof(int32_t) + sizeof(int64_t)));
    for (const KeyRun& run : runs_) {
      add_keys(run);
    }
    tidy_keys();
    Tensor used(kInt64, {std::ssize(keys_)});
    std::ranges::copy(keys_, used.data<int64_t>());
    return used;
  }

 private:
  void add_keys(const KeyRun& run) {
    for (int32_t i = 0; i < run.count; ++i) {
      keys_.push_back(run.start + i * run.step);
    }
    if (keys_.size() > most_keys_) tidy_keys();
  }

  void tidy_keys() {
    keys_.resize(sorter_.sort_unique(keys_).size());
    most_keys_ = std::max(4 * keys_.size(), std::min<size_t>(kLeastToTidy, 4 * pattern_.keys));
    has_all_ = has_all_ || std::ssize(keys_) == pattern_.keys;
  }

  void tidy_runs() {
    std::ranges::sort(runs_, {}, [](const KeyRun& run) {
      return std::tuple(run.step, run.start % run.step, run.start);
    });
    size_t count = 0;
    for (const KeyRun run : runs_) {
      if (count == 0 || !extend(runs_[count - 1], run)) runs_[count++] = run;
    }
    runs_.resize(count);
    most_runs_ = std::max(2 * count, kLeastToTidy);
  }

  const PatternStorage& pattern_;
  std::vector<KeyRun> runs_;
  std::vector<int32_t> keys_;
  size_t most_runs_ = kLeastToTidy;
  size_t most_keys_ = 0;
  bool has_all_ = false;
  std::unordered_set<const Formula*> seen_;
  Evaluator evaluator_;
  KeySorter sorter_;
};

}  // namespace

Tensor Pattern::used_keys() const {
  return allocating_for("Pattern.used_keys", [&] {
    KeyCollector collector(*storage_);
    if (storage_->formulas.empty()) collector.add(storage_->table().all());
    for (const FormulaPtr& formula : storage_->formulas) {
      collector.add(*formula);
    }
    return collector.finish();
  });
}

}  // namespace oarlock
