// Bringing a panel's rows, and then chunk after chunk of its columns, into shared memory.
#pragma once

#include "backends/gpu/attention/columns.h"
#include "backends/gpu/attention/job.h"
#include "backends/gpu/attention/tiles.h"

namespace oarlock::gpu::attention {

inline constexpr int kPanelRows = 64;
inline constexpr int kPanelWarps = kPanelRows / kTile;

// 16 more bytes put eight neighbouring lines on different banks.
template <class T, int kWidth>
inline constexpr int kLineStride = kWidth + Pack<T>::kCount;

/// A block's shared memory, for heads of up to kWidth.
template <class T, Pass kPass, int kWidth, bool kAdjusts>
struct Staged {
  static constexpr int kStride = kLineStride<T, kWidth>;
  // 8 KB of each operand lets a processor hold three blocks or more.
  static constexpr int kLines = 8192 / (kWidth * sizeof(T));
  static constexpr int kStages = kCopiesInBackground ? 2 : 1;

  using Shape = PanelShape<TilesFor<T>, kPass, kPanelRows, kLines, kWidth, kAdjusts>;

  struct alignas(16) Chunk {
    T lines[2][kLines * kStride];
    Notes<Shape> notes;
  };

  alignas(16) T rows[kPass == Pass::kForward ? 1 : 2][kPanelRows * kStride];
  alignas(16) Range row_keys[kPanelRows];
  Chunk chunks[kStages];
};

/// One thread's share of copying the vectors `index_at(0)` and on, with zeros for -1.
template <class T, int kLines, int kWidth>
class LineCopier {
 public:
  /// All the indices are loaded at once, so that their waits overlap.
  template <class IndexAt>
  OARLOCK_DEVICE explicit LineCopier(IndexAt index_at) {
    OARLOCK_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      indices_[step] = index_at(line_at(step));
    }
  }

  OARLOCK_DEVICE void start(const Matrices<T>& from, Head head, T* to) const {
    const int first = thread_index() % kPacks * Pack<T>::kCount;
    if (first >= kWidth / 2 && stops_at<kWidth>(kWidth / 2, from.width)) return;
    const T* start = from.start(head);
    const auto for_each_line = [&](auto copy) {
      OARLOCK_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const int count = indices_[step] < 0 ? 0 : from.width - first;
        const int64_t offset = indices_[step] * from.row_stride + first * from.column_stride;
        copy(&to[line_at(step) * kLineStride<T, kWidth> + first], start + (count > 0 ? offset : 0),
             count);
      }
    };
    if (from.is_packed) {
      for_each_line(
          [](T* place, const T* values, int count) { start_copy(place, values, count > 0); });
    } else {
      for_each_line([&](T* place, const T* values, int count) {
        *reinterpret_cast<Pack<T>*>(place) = gather(values, from.column_stride, count);
      });
    }
  }

 private:
  static constexpr int kPacks = kWidth / Pack<T>::kCount;
  static constexpr int kLinesAtOnce = kPanelWarps * kWarp / kPacks;
  static constexpr int kSteps = kLines / kLinesAtOnce;

  OARLOCK_DEVICE static int line_at(int step) {
    return step * kLinesAtOnce + thread_index() / kPacks;
  }

  int32_t indices_[kSteps];
};

template <class Memory, class T>
OARLOCK_DEVICE void start_rows(const Job<T>& job, Head head, const int32_t* rows, Memory& to) {
  using Shape = typename Memory::Shape;
  OARLOCK_UNROLL
  for (int which = 0; which < (Shape::kPass == Pass::kForward ? 1 : 2); ++which) {
    const LineCopier<T, kPanelRows, Shape::kSumWidth> copier([&](int line) {
      const int32_t row = rows[line];
      if (Shape::kPass != Pass::kKeys) return job.rows[which].position_of(row);
      return row >= 0 && job.hides(head, row) ? -1 : row;
    });
    copier.start(job.rows[which], head, to.rows[which]);
  }
  if (job.ranges.data == nullptr) return;
  if (const int row = thread_index(); row < kPanelRows) {
    to.row_keys[row] = keys_of(job, head, rows[row], Shape::kPass != Pass::kKeys);
  }
  __syncthreads();
}

/// For each chunk in turn.
template <class Memory, class T>
OARLOCK_DEVICE void start_chunk(const Job<T>& job, Head head,
                                ColumnWalk<typename Memory::Shape>& walk, const Range* row_keys,
                                typename Memory::Chunk& to) {
  walk.advance();
  const LineCopier<T, Memory::kLines, Memory::Shape::kSumWidth> copier(
      [&](int line) { return walk.column_at(line); });
  copier.start(job.columns[0], head, to.lines[0]);
  copier.start(job.columns[1], head, to.lines[1]);
  if (const int line = thread_index(); line < Memory::kLines) {
    walk.write_notes(line, walk.column_at(line), row_keys, to.notes);
  }
}

}  // namespace oarlock::gpu::attention
