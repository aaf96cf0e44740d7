// A panel's columns, chunk after chunk.
#pragma once

#include "backends/gpu/attention/job.h"
#include "backends/gpu/attention/panel_adjusting.h"
#include "backends/gpu/attention/softmax.h"
#include "backends/gpu/attention/tiles.h"

namespace oarlock::gpu::attention {

/// What tells one panel kernel's arithmetic from another's. It makes kSumWidth of a row's sums,
/// from chunks of kLines columns.
template <class TilesType, Pass kItsPass, int kItsRows, int kItsLines, int kItsSumWidth,
          bool kItAdjusts>
struct PanelShape {
  using Tiles = TilesType;
  using T = typename Tiles::Element;
  using Sum = SumOf<T>;

  static constexpr Pass kPass = kItsPass;
  static constexpr int kRows = kItsRows;
  static constexpr int kLines = kItsLines;
  static constexpr int kSumWidth = kItsSumWidth;
  static constexpr bool kAdjusts = kItAdjusts;
  /// Whether it uses BinarySoftmax.
  static constexpr bool kIsBinary = kIsHalf<T>;
};

/// What a chunk's columns have beside their vectors, in shared memory.
template <class Shape>
struct alignas(16) Notes {
  /// The rows that have each column, 16 to a worker.
  uint16_t masks[Shape::kRows / kTile][Shape::kLines];
  Summary<typename Shape::Sum> summaries[Shape::kPass == Pass::kKeys ? Shape::kLines : 1];
  Sides<Shape::kAdjusts ? Shape::kLines : 1> sides;
};

/// The keys that a query may have, or a key itself. A pair is in range where its two meet.
template <class T>
OARLOCK_DEVICE Range keys_of(const Job<T>& job, Head head, int32_t index, bool is_query) {
  if (index < 0) return {0, 0};
  return is_query ? job.range_of(head, index) : Range{index, index + 1};
}

/// The first chunk in which some row may lack some column. All the later ones may too.
template <class Shape>
OARLOCK_DEVICE int first_masked_chunk(const Job<typename Shape::T>& job, const Task& task) {
  if (Shape::kPass != Pass::kKeys && job.key_mask != nullptr) return 0;
  const int32_t full = job.plan.masks.data == nullptr ? task.columns : task.columns - task.listed;
  return smaller(full, task.in_range) / Shape::kLines;
}

/// A task with no columns has one that is empty, so that its rows are written.
template <class Shape>
OARLOCK_DEVICE int chunks_of(const Task& task) {
  return larger(task.columns - 1, 0) / Shape::kLines + 1;
}

/// Walks a task's stretches, and then its list.
template <class Shape>
class ColumnWalk {
 public:
  using T = typename Shape::T;

  OARLOCK_DEVICE ColumnWalk(const Job<T>& job, const Task& task, Head head)
      : job_(job),
        head_(head),
        next_stretch_(task.first_stretch),
        first_listed_(task.first_listed),
        all_listed_(task.skipped + task.listed),
        listed_(all_listed_ - task.columns - kLines),
        first_ranged_(smaller(task.in_range, task.columns) + listed_) {}

  /// To the first chunk, or to the next.
  OARLOCK_DEVICE void advance() {
    listed_ += kLines;
    if (listed_ >= 0) return;
    if ((stretch_.count -= kLines) > 0) {
      stretch_.start += kLines * stretch_.step;
    } else {
      stretch_ = job_.plan.stretches[next_stretch_++];
    }
  }

  /// -1 where there is none, or it is hidden.
  [[nodiscard]] OARLOCK_DEVICE int32_t column_at(int line) const {
    int32_t column = 0;
    if (listed_ < 0) {
      column = stretch_.start + line * stretch_.step;
    } else if (line < all_listed_ - listed_) {
      const Listed own(job_.plan, listed_ + line);
      column = job_.plan.panel_columns[first_listed_ + own.entry] + own.offset;
    } else {
      return -1;
    }
    return kPass != Pass::kKeys && job_.hides(head_, column) ? -1 : column;
  }

  /// `row_keys` are the rows' keys_of, if the job has ranges.
  OARLOCK_DEVICE void write_notes(int line, int32_t column, const Range* row_keys,
                                  Notes<Shape>& notes) const {
    if constexpr (kPass == Pass::kKeys) {
      Summary<SumOf<T>> summary{};
      if (column >= 0) summary = job_.summaries[job_.place_of(head_, column, job_.queries)];
      notes.summaries[line] = Shape::kIsBinary ? in_base_two(summary) : summary;
    }
    if constexpr (Shape::kAdjusts) {
      notes.sides.of[line] = side_of(job_, head_, column, /*is_query=*/kPass == Pass::kKeys);
      if (line == 0) notes.sides.first = listed_ < 0 && stretch_.step == 1 ? stretch_.start : -1;
    }
    const bool is_ranged = job_.ranges.data != nullptr && listed_ > first_ranged_;
    if (listed_ < 0 && !is_ranged && (kPass == Pass::kKeys || job_.key_mask == nullptr)) return;
    constexpr int kWords = Shape::kRows / kMaskRows;
    OARLOCK_UNROLL
    for (int word = 0; word < kWords; ++word) {
      uint64_t rows = column < 0 ? 0 : ~uint64_t{0};
      if (column >= 0 && listed_ >= 0 && job_.plan.masks.data != nullptr) {
        const int64_t entry = first_listed_ + Listed(job_.plan, listed_ + line).entry;
        rows = job_.plan.masks[entry * kWords + word];
      }
      OARLOCK_UNROLL
      for (int row = 0; row < kMaskRows; row += kTile) {
        notes.masks[(word * kMaskRows + row) / kTile][line] = static_cast<uint16_t>(rows >> row);
      }
    }
    if (is_ranged)
      narrow_masks(line, keys_of(job_, head_, column, kPass == Pass::kKeys), row_keys, notes);
  }

 private:
  static constexpr Pass kPass = Shape::kPass;
  static constexpr int kLines = Shape::kLines;

  OARLOCK_DEVICE static void narrow_masks(int line, Range keys, const Range* row_keys,
                                          Notes<Shape>& notes) {
    const auto* pairs = reinterpret_cast<const Pack<Range>*>(row_keys);
    OARLOCK_ROLLED
    for (auto& masks : notes.masks) {
      uint32_t rows = 0;
      OARLOCK_UNROLL
      for (int row = 0; row < kTile; row += 2) {
        const Pack<Range> two = *pairs++;
        rows |=
            (two.items[0].meets(keys) ? 1U << row : 0) | (two.items[1].meets(keys) ? 2U << row : 0);
      }
      masks[line] &= rows;
    }
  }

  const Job<T>& job_;
  Head head_;
  int64_t next_stretch_;
  int64_t first_listed_;
  int32_t all_listed_;
  /// The listed columns before this chunk. Negative within the stretches.
  int32_t listed_;
  /// Past this value of `listed_`, the ranges are tested.
  int32_t first_ranged_;
  Stretch stretch_{};
};

}  // namespace oarlock::gpu::attention
