// Cutting lists of entries into even pieces of work, in a way that no thread count changes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "backends/cpu/gather/micro_kernels.h"
#include "base/memory.h"

namespace oarlock::cpu::gather {

/// Memory that grows to the most that was asked of it, and has room for a vector after that.
class Scratch {
 public:
  /// What it held is lost if it grows.
  template <class T = std::byte>
  T* room(int64_t count, int64_t item_bytes = sizeof(T)) {
    const int64_t bytes = bytes_for(count, item_bytes) + kWidestVectorBytes;
    if (bytes > bytes_) {
      bytes_ = std::max(bytes, bytes_ + bytes_ / 2);
      memory_ = allocate(bytes_, 1);
    }
    return static_cast<T*>(memory_.get());
  }

 private:
  AlignedMemory memory_;
  int64_t bytes_ = 0;
};

/// Whole rows, or else some of the entries of a long one.
struct Piece {
  int64_t row;
  int64_t rows;
  int64_t entry;
  int64_t entries;
  /// If its row began in an earlier piece, how many earlier pieces are like that. Otherwise -1.
  int64_t carry;
};

/// A thread takes this many, so that what it prefetches at the end of one is its own to use.
inline constexpr int64_t kPiecesInARow = 8;

enum class LongRows { kCut, kWhole };

class Pieces {
 public:
  /// Each entry and each row costs about as much as `width` numbers do.
  Pieces(const sparse::Compressed& lines, int64_t width, LongRows long_rows = LongRows::kCut);

  [[nodiscard]] int64_t count() const { return std::ssize(all); }

  std::vector<Piece> all;
  int64_t carries = 0;
  /// How many are worth waking.
  int threads;
};

/// One thread's copy of a piece's indices.
class StretchReader {
 public:
  StretchReader(const Kernels& kernels, const sparse::Compressed& lines)
      : kernels_(kernels), lines_(lines) {}

  // Each of these has one more of Stretch's arrays.
  Stretch rows_of(const Piece& piece);
  Stretch entries_of(const Piece& piece);
  Stretch pairs_of(const Piece& piece);

 private:
  const Kernels& kernels_;
  const sparse::Compressed& lines_;
  Scratch starts_;
  Scratch others_;
  Scratch own_;
};

/// Writes the row of each of a stretch's entries to scratch.
void number_rows(const Stretch& stretch, int32_t* own);

}  // namespace oarlock::cpu::gather
