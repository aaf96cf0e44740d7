// Planning a pattern on an image or a video, whose rows share keys with those a whole line away.
//
// The grid is read from the pattern's runs, however that was made. Rows then go in strips a few
// lines high and a few frames deep, so that any panel of them is a compact tile.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "oarlock/pattern.h"
#include "ops/attention/dilation.h"

namespace oarlock::attention {

/// How far apart the neighbours of a token lie, with any dilation.
struct GridSteps {
  bool operator==(const GridSteps&) const = default;

  int32_t column;
  int32_t line;
  /// Past the last token, for an image.
  int32_t frame;
};

/// The golden ratio's steps share no period with a grid.
inline int64_t sampled_row(int64_t sample, int64_t rows) {
  return (sample + 1) * 40503 % 65536 * rows / 65536;
}

/// `row_at(index)` gives a row's runs. It looks at only a few.
template <class RowAt>
std::optional<GridSteps> find_grid(int64_t rows, RowAt row_at) {
  constexpr int64_t kSamples = 16;
  constexpr size_t kMostRuns = 4096;
  // Twice a run's middle, which moves evenly even where the runs' lengths differ, as in a disc.
  const auto centre = [](const KeyRun& run) { return int64_t{run.start} + run.last(); };
  std::vector<std::vector<int64_t>> centres;
  StepVote column;
  StepVote line;
  int64_t gaps = 0;
  for (int64_t sample = 0; sample < kSamples && rows > 0; ++sample) {
    const std::span<const KeyRun> runs = row_at(sampled_row(sample, rows));
    std::vector<int64_t>& own = centres.emplace_back();
    for (const KeyRun& run : runs.first(std::min(runs.size(), kMostRuns))) {
      if (run.count > 1) column.add(run.step, 1);
      if (!own.empty()) line.add(static_cast<int32_t>((centre(run) - own.back()) / 2), 1);
      gaps += own.empty() ? 0 : 1;
      own.push_back(centre(run));
    }
  }
  if (8 * line.lead <= gaps || line.leader <= column.leader || 2 * int64_t{line.leader} > rows) {
    return {};
  }

  StepVote frame;
  for (const std::vector<int64_t>& own : centres) {
    int64_t last = -1;
    for (size_t first = 0, end = 1; first < own.size(); first = end++) {
      while (end < own.size() && (own[end] - own[end - 1]) / 2 == line.leader) {
        ++end;
      }
      if (end - first == 1) continue;
      const int64_t middle = (own[first] + own[end - 1]) / 4;
      if (last >= 0) frame.add(static_cast<int32_t>(middle - last), 1);
      last = middle;
    }
  }
  const bool has_frames = frame.lead > 0 && frame.leader > line.leader && frame.leader < rows;
  return GridSteps{column.leader, line.leader,
                   has_frames ? frame.leader : static_cast<int32_t>(rows)};
}

struct Strip {
  int32_t lines = 1;
  int32_t frames = 1;
};

/// Visits all the rows, strip after strip, from the strip that has row `from` on, for as long as
/// `visit` returns true.
template <class Visit>
void for_each_in_strips(int64_t rows, GridSteps steps, Strip strip, int64_t from, Visit visit) {
  const int64_t depth = int64_t{strip.frames} * steps.frame;
  const int64_t height = int64_t{strip.lines} * steps.line;
  int64_t top = from % steps.frame / height * height;
  for (int64_t front = from / depth * depth; front < rows; front += depth, top = 0) {
    for (; top < std::min<int64_t>(steps.frame, rows - front); top += height) {
      const Axis columns(steps.line, steps.column);
      const int64_t bottom = std::min<int64_t>(top + height, steps.frame);
      for (int64_t place = 0; place < columns.places(); ++place) {
        const int32_t column = columns.index_at(place);
        for (int64_t frame = front; column >= 0 && frame < front + depth; frame += steps.frame) {
          const int64_t end = std::min(frame + bottom, rows);
          for (int64_t row = frame + top + column; row < end; row += steps.line) {
            if (!visit(static_cast<int32_t>(row))) return;
          }
        }
      }
    }
  }
}

/// The rows in the strips that cost least, or nothing if strips save little. `cost_of(some)`
/// gives the work on `count` rows that come together. A panel has
/// `panel_rows`.
template <class CostOf>
std::vector<int32_t> order_in_strips(int64_t rows, GridSteps steps, int64_t panel_rows,
                                     int64_t count, CostOf cost_of) {
  // Each shape is tried on a small share of the rows.
  const int64_t samples = std::clamp<int64_t>(rows / count / 16, 1, 4);
  std::vector<int32_t> order;
  const auto sampled_cost = [&](Strip strip) {
    int64_t cost = 0;
    int64_t sampled = 0;
    for (int64_t sample = 0; sample < samples; ++sample) {
      order.clear();
      for_each_in_strips(rows, steps, strip, sampled_row(sample, rows), [&](int32_t row) {
        order.push_back(row);
        return std::ssize(order) < count;
      });
      cost += cost_of(std::span<const int32_t>(order));
      sampled += std::ssize(order);
    }
    return static_cast<double>(cost) / static_cast<double>(sampled);
  };
  // Plain order reads memory best, so strips must save a tenth. Dilated rows have no such order.
  double least = sampled_cost({}) * (steps.column > 1 ? 1 : 0.9);
  Strip best;
  for (int32_t frames = 1; frames <= 8 && int64_t{frames - 1} * steps.frame < rows; frames *= 2) {
    for (int32_t lines = 1; lines <= 16 && int64_t{lines} * frames < panel_rows; lines *= 2) {
      if (lines * frames == 1) continue;
      if (const double cost = sampled_cost({lines, frames}); cost < least) {
        least = cost;
        best = {lines, frames};
      }
    }
  }
  order.clear();
  if (best.lines * best.frames == 1 && steps.column == 1) return order;
  order.reserve(rows);
  for_each_in_strips(rows, steps, best, 0, [&](int32_t row) {
    order.push_back(row);
    return true;
  });
  return order;
}

}  // namespace oarlock::attention
