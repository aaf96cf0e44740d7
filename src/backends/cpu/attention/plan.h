// How the CPU kernels walk a pattern.
//
// A row is one query of one head. Rows go in panels of two vectors' worth, one row to a lane. Keys
// that many of a panel's rows share take the panel path, which is a small matrix product with a
// mask. The rest take the row path, pair by pair. A few panels make a group, which one thread takes
// whole.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "core/pattern/storage.h"
#include "oarlock/pattern.h"
#include "ops/attention/key_limits.h"

namespace oarlock::cpu {

inline constexpr int kPanelVectors = 2;
inline constexpr int kMaxGroupRows = 128;
/// Siblings are neighbouring rows with the same keys, which the row path takes together.
inline constexpr int kMostSiblings = 4;
inline constexpr int kLeastSiblingKeys = 4;

/// Whether the rows that are planned together are few, and each has many keys. They are then one
/// group, so that each key comes from memory once.
inline bool is_thin(const PatternStorage& pattern, int64_t rows) {
  constexpr int64_t kLeastKeysForEachRow = 24;
  return rows <= kMaxGroupRows / 2 &&
         pattern.nnz() >= kLeastKeysForEachRow * rows * pattern.queries;
}

using attention::KeyRange;
using attention::kNoKeys;

/// The numbers from `first` up to, and without, `end`.
struct Interval {
  [[nodiscard]] int64_t size() const { return end - first; }

  int64_t first;
  int64_t end;
};

/// The keys of some rising blocks, as far as they lie within `range`, which each block meets.
struct BlockList {
  [[nodiscard]] KeyRange keys_of(int32_t block) const {
    return range.within(
        {block * size, static_cast<int32_t>(std::min(int64_t{block + 1} * size, kMaxLength))});
  }
  [[nodiscard]] KeyRange bounds() const {
    if (blocks.empty()) return kNoKeys;
    return {keys_of(blocks.front()).first, keys_of(blocks.back()).end};
  }
  /// No fewer than it has.
  [[nodiscard]] int64_t about_keys() const {
    return std::min<int64_t>(std::ssize(blocks) * size, range.end - range.first);
  }
  [[nodiscard]] BlockList within(KeyRange keys) const;

  std::span<const int32_t> blocks;
  int32_t size = 1;
  KeyRange range;
};

struct PlanRow {
  int32_t query;
  int32_t head;  ///< counted from the first of the heads that are planned together
};

/// Keys, and a bit for each row of a band that attends to all of them.
struct Span {
  KeyRun keys;
  uint32_t rows;
};

/// A panel's keys that need both of its vectors, or those that need only one.
struct Band {
  int first_row;  ///< in the group
  int rows;
  uint32_t first_span;
  uint32_t end_span;
  KeyRange bounds;
  /// Whether its keys are unlikely to be in the cache from the panel before.
  bool cold;
};

/// Where a row's scattered keys and its runs end, in its group's lists.
struct RowEnds {
  int64_t scattered = 0;
  int64_t runs = 0;
};

struct Group {
  [[nodiscard]] int size() const { return static_cast<int>(rows.size()); }
  [[nodiscard]] std::span<const Span> spans_of(const Band& band) const {
    return std::span(spans).subspan(band.first_span, band.end_span - band.first_span);
  }

  std::vector<PlanRow> rows;
  /// The panel path, panel by panel.
  std::vector<Band> bands;
  std::vector<Span> spans;
  /// The row path: each row has some scattered keys, and then some runs.
  std::vector<int32_t> scattered;
  std::vector<KeyRun> runs;
  std::vector<RowEnds> ends;
  /// Chosen keys stand in for the spans and the row path's lists. Bands all have the one list, and
  /// without bands each row has its own.
  std::vector<BlockList> lists;
  KeyRange bounds;
  /// Whether each band's and each row's keys rise, as they do unless the pattern is dilated.
  bool rising = true;
  /// Whether its rows are tiles of an image or a video, whose keys lie in many short runs.
  bool is_tiled = false;
  /// Work is counted in pairs on the row path.
  int64_t work = 0;
};

/// A task of the forward pass: a group, or some of the keys of a heavy one.
struct Piece {
  int64_t group;
  KeyRange keys;
  /// Where its rows' unfinished sums go, among its head's. Negative for a whole group.
  int64_t partial_row = -1;
};

/// A group in several pieces, whose unfinished sums lie one after another.
struct SplitGroup {
  int64_t group;
  int64_t partial_row;
  int pieces;
};

struct HeadPlan {
  std::vector<Group> groups;
  std::vector<Piece> pieces;
  std::vector<SplitGroup> split_groups;
  int64_t partial_rows = 0;
  int64_t scattered_pairs = 0;
  int64_t work = 0;
};

/// A HeadPlan for each head of the pattern.
using Plan = std::vector<HeadPlan>;

/// The pattern's plan for vectors of `lanes`, made on first use. `bundle` heads that have the same
/// keys and pattern are planned together, so that they share panels and read each key once.
const Plan& plan_for(const PatternStorage& pattern, int lanes, int64_t bundle);

/// Sets the plan's work and its pieces, once it has its groups. It cuts a group only if the head
/// would have fewer than about `most` pieces.
void cut_pieces(HeadPlan& plan, int64_t most);

/// Cuts the keys into at most `parts` ranges, on each of which these groups do about equal work.
std::vector<KeyRange> split_keys(std::span<const Group> groups, int parts);

}  // namespace oarlock::cpu
