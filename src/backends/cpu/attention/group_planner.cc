#include "backends/cpu/attention/group_planner.h"

#include <algorithm>
#include <array>
#include <bit>

namespace oarlock::cpu {
namespace {

// In pairs, as the costs of keys are: transposing a panel in and out, starting one more band, and
// starting a row on the row path.
constexpr int kPanelCost = 32;
constexpr int kBandCost = 20;
constexpr int kRowCost = 3;

// Fewer keys than this are quicker to read from a list than to count out.
constexpr int kShortestRun = 8;

// Longer siblings seldom lie in one batch.
constexpr int kMostSiblingKeys = 256;

KeyRange bounds_of(const KeyRun& run) {
  return {run.start, run.last() + 1};
}

/// Makes `next` part of `run`, if its keys go on at an even step.
bool absorb(KeyRun& run, const KeyRun& next) {
  const int32_t gap = next.start - run.last();
  if (gap <= 0 || (run.count > 1 && gap != run.step) || (next.count > 1 && gap != next.step)) {
    return false;
  }
  run = {run.start, run.count + next.count, gap};
  return true;
}

}  // namespace

GroupPlanner::Half GroupPlanner::half_of(uint32_t rows) const {
  if (rows >> lanes_ == 0) return kLow;
  return rows % (1U << lanes_) == 0 ? kHigh : kBoth;
}

int GroupPlanner::key_cost(uint32_t rows) const {
  // A narrow panel cannot hold many rows, and its row path has few lanes to work with as well.
  return std::min(half_of(rows) == kBoth ? kWholePanelKeyCost : kHalfPanelKeyCost,
                  half_of(rows) == kBoth ? lanes_ + 1 : lanes_ / 2 + 1);
}

int GroupPlanner::panel_gain(uint32_t rows) const {
  const int row_cost = std::popcount(rows & ~followers_) + std::popcount(rows & followers_) / 3;
  // The products for few rows take time by the row. Up to kMostSiblings, the row path is as fast.
  if (few_rows_ > kMostSiblings) return row_cost - std::min(key_cost(rows), 1 + few_rows_ / 5);
  // A lone panel waits for each key to come from memory, which the row path hides better.
  const int waiting = only_panel_ && followers_ != 0 ? 1 : 0;
  return row_cost - key_cost(rows) - waiting;
}

uint32_t GroupPlanner::find_followers(std::span<const std::span<const KeyRun>> rows,
                                      int32_t dilation) const {
  uint32_t followers = 0;
  for (size_t row = 1, leader = 0; row < rows.size(); ++row) {
    const bool follows =
        row - leader < kMostSiblings && std::ranges::equal(rows[row], rows[leader]);
    if (!follows) leader = row;
    const int64_t keys = follows ? count_keys(rows[row]) : 0;
    // A lone panel's long rows are cut into pieces.
    const bool fits = keys <= kMostSiblingKeys || (only_panel_ && dilation == 1);
    if (keys >= kLeastSiblingKeys && fits) followers |= 1U << row;
  }
  return followers;
}

const Group& GroupPlanner::plan(int64_t head, int32_t dilation, std::span<const PlanRow> rows,
                                bool is_tiled) {
  group_.rows.assign(rows.begin(), rows.end());
  group_.rising = dilation == 1;
  group_.is_tiled = is_tiled;
  group_.bands.clear();
  group_.spans.clear();
  group_.runs.clear();
  group_.scattered.clear();
  group_.ends.clear();

  std::array<std::span<const KeyRun>, kMaxGroupRows> keys;
  for (int row = 0; row < group_.size(); ++row) {
    const bool repeats = row > 0 && rows[row].query == rows[row - 1].query;
    keys[row] = repeats ? keys[row - 1] : reader_.row(head, rows[row].query, row);
  }
  for (int first = 0; first < group_.size(); first += kPanelVectors * lanes_) {
    const int count = std::min(kPanelVectors * lanes_, group_.size() - first);
    plan_panel(first, std::span(keys).subspan(first, count), dilation);
  }
  measure();
  return group_;
}

void GroupPlanner::plan_panel(int first_row, std::span<const std::span<const KeyRun>> rows,
                              int32_t dilation) {
  const std::span<const Span> all = union_.of(rows, pattern_.keys, dilation);
  followers_ = find_followers(rows, dilation);
  int64_t saved = 0;
  int64_t lost = 0;
  uint32_t thin_rows = 0;
  for (const Span& span : all) {
    const int64_t gain = int64_t{panel_gain(span.rows)} * span.keys.count;
    saved += std::max<int64_t>(gain, 0);
    lost += std::max<int64_t>(-gain, 0);
    thin_rows |= gain < 0 ? span.rows : 0;
  }

  const int64_t row_starts = kRowCost * std::ssize(rows);
  const int64_t thin_starts = int64_t{kRowCost} * std::popcount(thin_rows);
  if (saved + row_starts - std::min(lost, thin_starts) <= kPanelCost) {
    for (const std::span<const KeyRun> runs : rows) {
      add_row(runs);
    }
    return;
  }
  // The few thin keys at a window's edges cost less here than starting the row path for them.
  const bool keep_thin = lost <= 2 * thin_starts;
  shared_.clear();
  thin_.clear();
  for (const Span& span : all) {
    (keep_thin || panel_gain(span.rows) >= 0 ? shared_ : thin_).push_back(span);
  }
  add_bands(first_row, static_cast<int>(rows.size()));
  add_thin_rows(static_cast<int>(rows.size()));
}

void GroupPlanner::add_bands(int first_row, int rows) {
  std::array<int64_t, 3> keys{};
  for (const Span& span : shared_) {
    keys[half_of(span.rows)] += span.keys.count;
  }
  const auto band_of = [&](const Span& span) {
    const Half half = half_of(span.rows);
    const bool pays = keys[half] * (kWholePanelKeyCost - kHalfPanelKeyCost) > kBandCost;
    return pays || keys[kBoth] == 0 ? half : kBoth;
  };

  for (const Half half : {kLow, kBoth, kHigh}) {
    const int skipped = half == kHigh ? lanes_ : 0;
    const auto first_span = static_cast<uint32_t>(group_.spans.size());
    KeyRange bounds = kNoKeys;
    int64_t count = 0;
    int64_t jumps = 0;
    int64_t next_key = 0;
    for (const Span& span : shared_) {
      if (band_of(span) != half) continue;
      bounds.widen_to(bounds_of(span.keys));
      count += span.keys.count;
      jumps += span.keys.start != next_key ? 1 : 0;
      next_key = int64_t{span.keys.last()} + span.keys.step;
      const uint32_t attending = span.rows >> skipped;
      const bool like_last =
          group_.spans.size() > first_span && group_.spans.back().rows == attending;
      if (like_last && absorb(group_.spans.back().keys, span.keys)) continue;
      group_.spans.push_back({span.keys, attending});
    }
    if (group_.spans.size() == first_span) continue;
    const bool scattered = !group_.is_tiled && jumps > 3 && 32 * jumps > count &&
                           bounds.end - bounds.first > 4 * count;
    group_.bands.push_back({.first_row = first_row + skipped,
                            .rows = half == kLow ? std::min(rows, lanes_) : rows - skipped,
                            .first_span = first_span,
                            .end_span = static_cast<uint32_t>(group_.spans.size()),
                            .bounds = bounds,
                            .cold = scattered || only_panel_ || (few_rows_ > 0 && first_row == 0)});
  }
}

void GroupPlanner::add_thin_rows(int rows) {
  thin_rows_.resize(std::max<size_t>(rows, thin_rows_.size()));
  for (const Span& span : thin_) {
    for (uint32_t bits = span.rows; bits != 0; bits &= bits - 1) {
      std::vector<KeyRun>& runs = thin_rows_[std::countr_zero(bits)];
      if (runs.empty() || !absorb(runs.back(), span.keys)) runs.push_back(span.keys);
    }
  }
  for (int row = 0; row < rows; ++row) {
    add_row(thin_rows_[row]);
    thin_rows_[row].clear();
  }
}

void GroupPlanner::add_row(std::span<const KeyRun> runs) {
  for (const KeyRun& run : runs) {
    if (run.count >= kShortestRun) {
      group_.runs.push_back(run);
      continue;
    }
    for (int32_t i = 0; i < run.count; ++i) {
      group_.scattered.push_back(run.start + i * run.step);
    }
  }
  group_.ends.push_back({std::ssize(group_.scattered), std::ssize(group_.runs)});
}

void GroupPlanner::measure() {
  group_.bounds = kNoKeys;
  group_.work = int64_t{kRowCost} * group_.size() + std::ssize(group_.scattered);
  for (const int32_t key : group_.scattered) {
    group_.bounds.widen_to({key, key + 1});
  }
  for (const Band& band : group_.bands) {
    group_.bounds.widen_to(band.bounds);
    const int64_t cost = band.rows > lanes_ ? kWholePanelKeyCost : kHalfPanelKeyCost;
    for (const Span& span : group_.spans_of(band)) {
      group_.work += span.keys.count * cost;
    }
  }
  for (const KeyRun& run : group_.runs) {
    group_.bounds.widen_to(bounds_of(run));
    group_.work += run.count;
  }
}

}  // namespace oarlock::cpu
