// How a block's share of a product lies in shared memory, and how it gets there.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/gpu/linear/matrix.h"
#include "backends/gpu/threads.h"

namespace oarlock::gpu::linear {

inline constexpr int kTileColumns = 128;
inline constexpr int kTallRows = 128;
inline constexpr int kFlatRows = 16;
/// A step along the depth takes one cache line of each row and column.
inline constexpr int kStepBytes = 128;

/// With background copies, the next step lands in a second stage of shared memory. Otherwise it
/// waits in registers. The chips that have such copies are those with a matrix unit, and room.
inline constexpr int kStages = kCopiesInBackground && kHasMatrixUnit ? 2 : 1;

/// A rectangle of a matrix, on its way to shared memory. What lies outside the matrix is zero.
template <class T, int kLines, int kLength, int kThreads>
class Patch {
 public:
  /// In bytes. An odd number of packs puts any eight neighbouring lines in different banks.
  static constexpr int kStride = kLength * sizeof(T) + kPackBytes;

  /// For a matrix that has packs.
  OARLOCK_DEVICE void start(const Matrix& matrix, Place corner, char* patch) {
    const Place own = own_place(corner);
    const T* from = static_cast<const T*>(matrix.data) + (own.row * matrix.row_stride + own.column);
    const int lines = own.column < matrix.columns ? lines_from(own, matrix) : 0;
    OARLOCK_UNROLL
    for (int turn = 0; turn < kTurns; ++turn, from += kLinesAtOnce * matrix.row_stride) {
      const bool is_there = turn * kLinesAtOnce < lines;
      if constexpr (kStages == 2) {
        start_copy(own_pack(patch, turn), from, is_there);
      } else {
        waiting_[turn] = Words{};
        if (is_there) waiting_[turn] = *reinterpret_cast<const Words*>(from);
      }
    }
  }

  /// Other threads see it after a barrier.
  OARLOCK_DEVICE void finish(char* patch) const {
    if constexpr (kStages == 2) {
      finish_copies();
    } else {
      OARLOCK_UNROLL
      for (int turn = 0; turn < kTurns; ++turn) {
        *reinterpret_cast<Words*>(own_pack(patch, turn)) = waiting_[turn];
      }
    }
  }

  /// In place of those two, for a matrix of any strides and alignment.
  static OARLOCK_DEVICE void gather(const Matrix& matrix, Place corner, char* patch) {
    const Place own = own_place(corner);
    const int lines = lines_from(own, matrix);
    const auto length = static_cast<int>(smaller<int64_t>(matrix.columns - own.column, kLength));
    const T* from = matrix.at<T>(own.row, own.column);
    for (const int line : share_of_lines()) {
      Pack<T> pack{};
      OARLOCK_UNROLL
      for (int item = 0; item < Pack<T>::kCount; ++item) {
        if (line < lines && item < length) pack.items[item] = from[item * matrix.column_stride];
      }
      *reinterpret_cast<Pack<T>*>(own_pack(patch, 0) + line * kStride) = pack;
      from += kLinesAtOnce * matrix.row_stride;
    }
  }

 private:
  using Words = Pack<uint32_t>;

  static constexpr int kPacksInLine = kLength / Pack<T>::kCount;
  static constexpr int kLinesAtOnce = kThreads / kPacksInLine;
  static constexpr int kTurns = kLines / kLinesAtOnce;

  static OARLOCK_DEVICE int own_line() { return thread_index() / kPacksInLine; }
  static OARLOCK_DEVICE int own_item() { return thread_index() % kPacksInLine * Pack<T>::kCount; }

  static OARLOCK_DEVICE Place own_place(Place corner) {
    return {corner.row + own_line(), corner.column + own_item()};
  }

  static OARLOCK_DEVICE char* own_pack(char* patch, int turn) {
    return patch + ((own_line() + turn * kLinesAtOnce) * kStride + own_item() * int{sizeof(T)});
  }

  static OARLOCK_DEVICE int lines_from(Place own, const Matrix& matrix) {
    return static_cast<int>(smaller<int64_t>(matrix.rows - own.row, kLines));
  }

  /// Counted from the thread's own. Its length is not a constant, which keeps the loop rolled.
  static OARLOCK_DEVICE Strided<int> share_of_lines() {
    return {0, kLines, thread_count() / kPacksInLine};
  }

  Words waiting_[kTurns];
};

constexpr int threads_of_tile(int rows) {
  return rows == kTallRows ? 256 : 128;
}

constexpr int stage_bytes(int rows) {
  return (rows + kTileColumns) * (kStepBytes + kPackBytes);
}

/// The left operand's lines run along the depth. So do the right one's, unless it lies across.
template <class Element, int kRowCount, bool kLiesAcross>
struct Tile {
  using T = Element;
  using Sum = std::conditional_t<std::is_same_v<T, int8_t>, int32_t, SumOf<T>>;

  static constexpr int kRows = kRowCount;
  static constexpr bool kIsAcross = kLiesAcross;
  static constexpr int kDepth = kStepBytes / sizeof(T);
  static constexpr int kThreads = threads_of_tile(kRows);
  /// Two blocks on a processor hide each other's barriers, but doubles need all its registers.
  static constexpr int kBlocksAtOnce = sizeof(T) == 8 ? 1 : 2;

  using Left = Patch<T, kRows, kDepth, kThreads>;
  using Right = std::conditional_t<kIsAcross, Patch<T, kDepth, kTileColumns, kThreads>,
                                   Patch<T, kTileColumns, kDepth, kThreads>>;

  /// A stage holds a step of the left operand, and then one of the right.
  static constexpr int kRightOffset = kRows * Left::kStride;
  static constexpr int kStageBytes = stage_bytes(kRows);
};

/// How much of a step of a tile lies inside the product.
struct Extent {
  int rows;
  int columns;
  int depth;
};

}  // namespace oarlock::gpu::linear
