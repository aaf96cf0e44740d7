// Parts of a pattern.
#include <algorithm>
#include <vector>

#include "base/message.h"
#include "core/integers.h"
#include "core/layout.h"
#include "core/pattern/merge.h"
#include "core/pattern/row_reader.h"

namespace oarlock {
namespace {

constexpr std::string_view kSelect = "Pattern.select";
// Finding a run among the kept keys costs as much as reading this many entries.
constexpr double kEntriesPerSearch = 8;

std::vector<int32_t> read_rising(std::string_view name, const TensorView& view, int64_t length) {
  const IndexArgument list(kSelect, name, view, 1, 1);
  const std::string extent = concat("the pattern has ", length, " ", name);
  if (list.length() > length) fail(kSelect, name, " is ", view.shape(), ", but ", extent);
  std::vector<int32_t> indices(list.length());
  list.read(0, 0, list.length(), length - 1, extent, indices.data());
  const auto fall = std::ranges::adjacent_find(indices, std::greater_equal());
  if (fall != indices.end()) {
    list.reject(0, fall + 1 - indices.begin(), concat(fall[1]),
                concat("must be above the one before it, ", *fall));
  }
  return indices;
}

/// Writes the run's keys that are among `kept`, by their places there.
void add_kept(KeyRun run, std::span<const int32_t> kept, RunWriter& row) {
  const auto first = std::ranges::lower_bound(kept, run.start);
  const auto end = std::upper_bound(first, kept.end(), run.last());
  const auto start = static_cast<int32_t>(first - kept.begin());
  if (run.step == 1) return row.add_range(start, end - kept.begin());
  if (end - first == run.last() - run.start + 1) return row.add_run({start, run.count, run.step});
  if (end - first < run.count) {
    for (auto next = first; next != end; ++next) {
      if ((*next - run.start) % run.step == 0)
        row.add_key(static_cast<int32_t>(next - kept.begin()));
    }
    return;
  }
  for (auto next = first; run.count > 0;) {
    const int32_t key = take_front(run, 1).start;
    next = std::lower_bound(next, end, key);
    if (next != end && *next == key) row.add_key(static_cast<int32_t>(next - kept.begin()));
  }
}

}  // namespace

Pattern Pattern::select(const TensorView& queries, const TensorView& keys) const {
  return allocating_for(kSelect, [&] {
    const std::vector<int32_t> rows = read_rising("queries", queries, num_queries());
    const std::vector<int32_t> kept = read_rising("keys", keys, num_keys());
    const KeyBounds bounds = kept.empty() ? KeyBounds{0, 0} : KeyBounds{kept[0], kept.back() + 1};
    const RowMaker make_row = [&, reader = RowReader(*storage_)](int64_t head, int64_t query,
                                                                 RunWriter& written) mutable {
      const std::span<const KeyRun> own = reader.row(head, rows[query], 0, bounds);
      for (const KeyRun run : runs_between(own, bounds.first, bounds.end)) {
        add_kept(run, kept, written);
      }
    };
    const Dims part = leading_dims(shape(), 2) + Dims{std::ssize(rows), std::ssize(kept)};
    const double runs =
        is_small_pattern(part) ? 0 : sample_runs(num_heads(), std::ssize(rows), make_row);
    const BuildEstimate estimate{.entries = runs * kEntriesPerSearch, .runs = runs};
    return PatternStorage::wrap(std::make_shared<const PatternStorage>(
        part, build_table(num_heads(), std::ssize(rows), estimate, make_row)));
  });
}

}  // namespace oarlock
