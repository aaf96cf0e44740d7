// Bringing a panel's rows, and then chunk after chunk of its columns, into shared memory.
#pragma once

#include "backends/gpu/attention/columns.h"
#include "backends/gpu/attention/copying.h"
#include "backends/gpu/attention/job.h"
#include "backends/gpu/attention/tiles.h"

namespace oarlock::gpu::attention {

inline constexpr int kPanelWarps = kCopyingWarps;

/// A block's shared memory, for heads of up to kWidth. A tall panel has 32 rows for each warp,
/// which halves the loads for each product. That takes all the registers, so its weights are one
/// term, and it has no options.
template <class T, Pass kPass, int kWidth, bool kAdjusts, bool kIsTall>
struct Staged {
  static constexpr int kRowTiles = kIsTall ? 2 : 1;
  static constexpr int kRows = kPanelWarps * kRowTiles * kTile;
  static constexpr int kRowWidth = kWidth;
  /// Two sums of 256 values do not fit in registers, so such a task is done twice, for half of
  /// each.
  static constexpr int kSumWidth = kPass == Pass::kKeys ? smaller(kWidth, 128) : kWidth;
  /// As many columns as the registers have room for, beside the sums.
  static constexpr int kLines = [] {
    const bool is_long = kIsHalf<T> && kDeviceType == OARLOCK_CUDA &&
                         (kPass == Pass::kForward || (kPass == Pass::kQueries && kWidth < 256));
    return smaller<int>((is_long ? 16384 : 8192) / (kWidth * sizeof(T)), 64);
  }();
  static constexpr int kStride = PaddedTile<T, kLines, kWidth>::kStride;

  using Shape = PanelShape<TilesFor<T, kIsTall>, kPass, kRows, kLines, kSumWidth, kAdjusts>;

  PaddedTile<T, kRows, kWidth> rows[kPass == Pass::kForward ? 1 : 2];
  PaddedTile<T, kLines, kWidth> lines[2];
  /// A chunk's, and the next one's.
  Notes<Shape> notes[2];
  alignas(16) Range row_keys[kRows];
};

/// One thread's share of the copies for a task.
template <class Memory>
class Stager {
 public:
  using Shape = typename Memory::Shape;
  using T = typename Shape::T;

  OARLOCK_DEVICE Stager(const Job<T>& job, const Task& task, Head head, Memory& memory)
      : job_(job),
        head_(head),
        memory_(memory),
        walk_(job, task, head),
        starts_{job.columns[0].start(head), job.columns[1].start(head)} {}

  OARLOCK_DEVICE void start_rows(const int32_t* rows) {
    const int line = TileCopier<Shape::kRows>::own_line();
    const int32_t row = line < Shape::kRows ? rows[line] : -1;
    const bool is_hidden = kRowsAreKeys && row >= 0 && job_.hides(head_, row);
    OARLOCK_UNROLL
    for (int which = 0; which < (Shape::kPass == Pass::kForward ? 1 : 2); ++which) {
      const Matrices<T>& from = job_.rows[which];
      const int32_t index = kRowsAreKeys ? row : from.position_of(row);
      TileCopier<Shape::kRows>(is_hidden ? -1 : index)
          .start(from, from.start(head_), memory_.rows[which]);
    }
    if (job_.ranges.data == nullptr) return;
    if (line < Shape::kRows) memory_.row_keys[line] = keys_of(job_, head_, row, !kRowsAreKeys);
    __syncthreads();
  }

  /// For each chunk in turn. It writes the notes.
  OARLOCK_DEVICE void move_to(int chunk) {
    walk_.advance();
    if (const int line = TileCopier<Shape::kLines>::own_line(); line < Shape::kLines) {
      column_ = walk_.column_at(line);
      walk_.write_notes(line, column_, memory_.row_keys, memory_.notes[chunk % 2]);
    }
  }

  OARLOCK_DEVICE void start_lines(int which) const {
    TileCopier<Shape::kLines>(column_).start(job_.columns[which], starts_[which],
                                             memory_.lines[which]);
  }

 private:
  static constexpr bool kRowsAreKeys = Shape::kPass == Pass::kKeys;

  const Job<T>& job_;
  Head head_;
  Memory& memory_;
  ColumnWalk<Shape> walk_;
  const T* starts_[2];
  int32_t column_ = -1;
};

}  // namespace oarlock::gpu::attention
