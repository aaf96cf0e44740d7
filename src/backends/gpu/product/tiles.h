// How a block's share of a product lies in shared memory, and how it gets there.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/gpu/product/matrix.h"
#include "backends/gpu/threads.h"

namespace oarlock::gpu {

inline constexpr int kTileColumns = 128;
inline constexpr int kTallRows = 128;
inline constexpr int kShortRows = 32;
inline constexpr int kFlatRows = 16;
/// A step along the depth takes one cache line of each row and column.
inline constexpr int kStepBytes = 128;

/// The most depth that one block takes. Products of bytes reach 2^14, so their sums fit in 32 bits.
inline constexpr int kMaxSplitDepth = 1 << 16;

/// With background copies, the next step lands in a second stage of shared memory. Otherwise it
/// waits in registers. The chips that have such copies are those with a matrix unit, and room.
inline constexpr int kStages = kCopiesInBackground && kHasMatrixUnit ? 2 : 1;

/// A rectangle that moves through a matrix, down or to the right, and is brought to shared memory
/// at each step. What lies outside the matrix is zero.
template <class T, int kLines, int kLength, int kThreads, bool kMovesDown>
class Window {
 public:
  /// In bytes. An odd number of packs puts any eight neighbouring lines in different banks.
  static constexpr int kStride = kLength * sizeof(T) + kPackBytes;

  OARLOCK_DEVICE Window(const Matrix& matrix, Place corner, int term)
      : matrix_(matrix),
        from_(matrix.at<T>(corner.row + own_line(), corner.column + own_item(), term)),
        lines_(at_most(kMaxSplitDepth, matrix.rows - corner.row) - own_line()),
        length_(at_most(kMaxSplitDepth, matrix.columns - corner.column) - own_item()) {}

  OARLOCK_DEVICE void advance() {
    if constexpr (kMovesDown) {
      from_ += kLines * matrix_.row_stride;
      lines_ -= kLines;
    } else {
      from_ += kLength * matrix_.column_stride;
      length_ -= kLength;
    }
  }

  /// For a matrix that has packs.
  OARLOCK_DEVICE void start(char* shared) {
    const T* from = from_;
    OARLOCK_UNROLL
    for (int turn = 0; turn < kTurns; ++turn, from += kLinesAtOnce * matrix_.row_stride) {
      const bool is_there = length_ > 0 && turn * kLinesAtOnce < lines_;
      if constexpr (kStages == 2) {
        start_copy(own_pack(shared, turn * kLinesAtOnce), from, is_there);
      } else {
        waiting_[turn] = uint4{0, 0, 0, 0};
        if (is_there) waiting_[turn] = *reinterpret_cast<const uint4*>(from);
      }
    }
  }

  /// Other threads see it after a barrier.
  OARLOCK_DEVICE void finish(char* shared) const {
    if constexpr (kStages == 2) {
      finish_copies();
    } else {
      OARLOCK_UNROLL
      for (int turn = 0; turn < kTurns; ++turn) {
        *reinterpret_cast<uint4*>(own_pack(shared, turn * kLinesAtOnce)) = waiting_[turn];
      }
    }
  }

  /// In place of those two, for a matrix of any strides and alignment.
  OARLOCK_DEVICE void gather(char* shared) const {
    // The step is kLinesAtOnce. Not knowing that, the compiler leaves this rare loop rolled.
    for (int line = 0; line < kLines; line += thread_count() / kPacksInLine) {
      const T* from = from_ + line * matrix_.row_stride;
      Pack<T> pack{};
      OARLOCK_UNROLL
      for (int item = 0; item < Pack<T>::kCount; ++item, from += matrix_.column_stride) {
        if (line < lines_ && item < length_) pack.items[item] = *from;
      }
      *reinterpret_cast<Pack<T>*>(own_pack(shared, line)) = pack;
    }
  }

 private:
  static constexpr int kPacksInLine = kLength / Pack<T>::kCount;
  static constexpr int kLinesAtOnce = kThreads / kPacksInLine;
  static constexpr int kTurns = kLines / kLinesAtOnce;

  static OARLOCK_DEVICE int own_line() { return thread_index() / kPacksInLine; }
  static OARLOCK_DEVICE int own_item() { return thread_index() % kPacksInLine * Pack<T>::kCount; }

  static OARLOCK_DEVICE char* own_pack(char* shared, int line) {
    return shared + ((own_line() + line) * kStride + own_item() * int{sizeof(T)});
  }

  const Matrix& matrix_;
  /// The thread's first pack, and how much of the matrix lies from there on.
  const T* from_;
  int lines_;
  int length_;
  uint4 waiting_[kTurns];
};

/// The left operand's lines run along the depth. So do the right one's, unless it lies across.
template <class Element, int kRowCount, bool kLiesAcross>
struct Tile {
  using T = Element;
  using Sum = std::conditional_t<std::is_same_v<T, int8_t>, int32_t, SumOf<T>>;

  static constexpr int kRows = kRowCount;
  static constexpr bool kIsAcross = kLiesAcross;
  static constexpr int kDepth = kStepBytes / sizeof(T);
  static constexpr int kThreads = kRows == kFlatRows ? 128 : 256;
  /// Two blocks on a processor hide each other's barriers, unless one needs all its registers: for
  /// doubles, or for the step that waits.
  static constexpr int kBlocksAtOnce =
      (sizeof(T) < 8 || kRows == kShortRows) && kStages == 2 ? 2 : 1;

  using Left = Window<T, kRows, kDepth, kThreads, false>;
  using Right = std::conditional_t<kIsAcross, Window<T, kDepth, kTileColumns, kThreads, true>,
                                   Window<T, kTileColumns, kDepth, kThreads, false>>;

  /// A stage holds a step of the left operand, and then one of the right.
  static constexpr int kRightOffset = kRows * Left::kStride;
  static constexpr int kStageBytes = (kRows + kTileColumns) * Left::kStride;

  static int shared_bytes(const Chip& chip) {
    return kStageBytes * (kCopiesInBackground && 2 * kStageBytes <= chip.shared_bytes ? 2 : 1);
  }
};

/// How much of a step of a tile lies inside the product.
struct Extent {
  int rows;
  int columns;
  int depth;
};

}  // namespace oarlock::gpu
