// Bringing a panel's rows, and then chunk after chunk of its columns, into shared memory.
#pragma once

#include "backends/gpu/attention/job.h"
#include "backends/gpu/attention/tiles.h"

namespace oarlock::gpu::attention {

inline constexpr int kPanelWarps = kPanelRows / kTile;

/// A block's shared memory, for heads of up to kWidth.
template <class T, Pass kPass, int kWidth>
struct Staged {
  // 16 more bytes put eight neighbouring lines on different banks.
  static constexpr int kStride = kWidth + Pack<T>::kCount;
  static constexpr int kBytesPerLine = kWidth * sizeof(T);
  // As many as registers allow. Chips that do not copy in the background have less shared memory.
  static constexpr int kLines =
      kIsHalf<T> && (kWidth == 64 || (kPass == Pass::kForward && kCopiesInBackground)) ? 64
      : kBytesPerLine <= 256 || kCopiesInBackground                                    ? 32
                                                                                       : 16;
  static constexpr int kStages = kCopiesInBackground ? 2 : 1;

  struct alignas(16) Chunk {
    T lines[2][kLines * kStride];
    /// The rows that have each column, 16 to a warp.
    uint16_t masks[kPanelWarps][kLines];
    Summary<SumOf<T>> summaries[kPass == Pass::kKeys ? kLines : 1];
  };

  alignas(16) T rows[kPass == Pass::kForward ? 1 : 2][kPanelRows * kStride];
  Chunk chunks[kStages];
};

/// Starts to copy the vectors `index_at(0)` and on, with zeros for -1 and up to a whole tile.
template <int kLines, int kStride, class T, class IndexAt>
OARLOCK_DEVICE void stage_lines(const Matrices<T>& from, Head head, IndexAt index_at, T* to) {
  constexpr int kPerPack = Pack<T>::kCount;
  constexpr int kPacks = kStride / kPerPack - 1;
  constexpr int kLinesAtOnce = kPanelWarps * kWarp / kPacks;
  const int first = thread_index() % kPacks * kPerPack;
  if (first >= ceil_div(from.width, kTile) * kTile) return;
  const T* start = from.start(head);
  OARLOCK_UNROLL
  for (int done = 0; done < kLines; done += kLinesAtOnce) {
    const int line = done + thread_index() / kPacks;
    const int32_t index = index_at(line);
    const int count = index < 0 ? 0 : from.width - first;
    const T* values =
        count > 0 ? start + index * from.row_stride + first * from.column_stride : start;
    T* place = to + (line * kStride + first);
    if (from.is_packed) {
      start_copy(place, values, count > 0);
    } else {
      *reinterpret_cast<Pack<T>*>(place) = gather(values, from.column_stride, count);
    }
  }
}

/// Walks a task's stretches, and then its list.
template <class T, Pass kPass, int kWidth>
class ChunkStager {
 public:
  using Memory = Staged<T, kPass, kWidth>;
  static constexpr int kLines = Memory::kLines;

  OARLOCK_DEVICE ChunkStager(const Job<T>& job, const Task& task, Head head)
      : job_(job), task_(task), head_(head), next_stretch_(task.first_stretch) {}

  [[nodiscard]] OARLOCK_DEVICE int chunks() const { return ceil_div(task_.columns, kLines); }

  /// Whether some row may lack some column of it.
  [[nodiscard]] OARLOCK_DEVICE bool is_masked(int chunk) const {
    return listed_before(chunk) >= 0 || (kPass != Pass::kKeys && job_.key_mask != nullptr);
  }

  /// For each chunk in turn.
  OARLOCK_DEVICE void start(int chunk, typename Memory::Chunk& to) {
    const int listed = listed_before(chunk);
    if (listed < 0 && stretch_.count == 0) stretch_ = job_.plan.stretches[next_stretch_++];
    const auto column_at = [&](int line) {
      if (listed + line >= task_.listed && listed >= 0) return -1;
      const int32_t column = listed < 0
                                 ? stretch_.start + line * stretch_.step
                                 : job_.plan.panel_columns[task_.first_listed + listed + line];
      return kPass != Pass::kKeys && job_.hides(head_, column) ? -1 : column;
    };
    stage_lines<kLines, Memory::kStride>(job_.columns[0], head_, column_at, to.lines[0]);
    stage_lines<kLines, Memory::kStride>(job_.columns[1], head_, column_at, to.lines[1]);
    if (const int line = thread_index();
        line < kLines && (kPass == Pass::kKeys || is_masked(chunk))) {
      const int32_t column = column_at(line);
      uint64_t rows = column < 0 ? 0 : ~uint64_t{0};
      if (column >= 0 && listed >= 0) rows = job_.plan.masks[task_.first_listed + listed + line];
      OARLOCK_UNROLL
      for (int warp = 0; warp < kPanelWarps; ++warp) {
        to.masks[warp][line] = static_cast<uint16_t>(rows >> warp * kTile);
      }
      if constexpr (kPass == Pass::kKeys) {
        to.summaries[line] = column < 0
                                 ? Summary<SumOf<T>>{}
                                 : job_.summaries[job_.place_of(head_, column, job_.queries)];
      }
    }
    if (listed < 0 && (stretch_.count -= kLines) > 0) stretch_.start += kLines * stretch_.step;
  }

 private:
  /// Negative within the stretches.
  [[nodiscard]] OARLOCK_DEVICE int listed_before(int chunk) const {
    return chunk * kLines - (task_.columns - task_.listed);
  }

  const Job<T>& job_;
  const Task& task_;
  Head head_;
  int64_t next_stretch_;
  Stretch stretch_{};
};

}  // namespace oarlock::gpu::attention
