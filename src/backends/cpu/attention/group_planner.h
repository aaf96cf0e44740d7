// Deciding, for each key of a group's panels, which path it takes.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backends/cpu/attention/key_union.h"
#include "backends/cpu/attention/plan.h"
#include "core/pattern/row_reader.h"

namespace oarlock::cpu {

// Measured costs, in pairs on the row path. They change little with head size or instruction set,
// since a key in a panel and a pair on the row path both scale with them.
inline constexpr int kWholePanelKeyCost = 6;
inline constexpr int kHalfPanelKeyCost = 4;

/// Keeps its scratch from one group to the next.
class GroupPlanner {
 public:
  GroupPlanner(const PatternStorage& pattern, int lanes, int64_t rows)
      : pattern_(pattern),
        reader_(pattern),
        lanes_(lanes),
        only_panel_(rows <= int64_t{kPanelVectors} * lanes),
        few_rows_(is_thin(pattern, rows) ? static_cast<int>(rows) : 0) {}

  /// The result is valid until the next call.
  const Group& plan(int64_t head, int32_t dilation, std::span<const PlanRow> rows,
                    bool is_tiled = false);

 private:
  enum Half { kBoth, kLow, kHigh };

  void plan_panel(int first_row, std::span<const std::span<const KeyRun>> rows, int32_t dilation);
  void add_bands(int first_row, int rows);
  void add_thin_rows(int rows);
  void add_row(std::span<const KeyRun> runs);
  void measure();
  [[nodiscard]] Half half_of(uint32_t rows) const;
  [[nodiscard]] int key_cost(uint32_t rows) const;
  /// What a key that these rows share saves on the panel path.
  [[nodiscard]] int panel_gain(uint32_t rows) const;
  /// A bit for each row that is a later sibling, and so costs little on the row path.
  [[nodiscard]] uint32_t find_followers(std::span<const std::span<const KeyRun>> rows,
                                        int32_t dilation) const;

  const PatternStorage& pattern_;
  RowReader reader_;
  int lanes_;
  bool only_panel_;
  /// All the rows if they are thin against their keys, and else 0.
  int few_rows_;
  uint32_t followers_ = 0;
  KeyUnion union_;
  std::vector<Span> shared_;
  std::vector<Span> thin_;
  std::vector<std::vector<KeyRun>> thin_rows_;
  Group group_;
};

}  // namespace oarlock::cpu
