// Cutting two CSR matrices of one shape into even blocks, and merging each block's entries.
#pragma once

#include <array>

#include "backends/cpu/elementwise/stretches.h"
#include "base/memory.h"

namespace oarlock::cpu::elementwise {

/// The same rows and columns of a and of b.
using Block = std::array<Stretch, 2>;

class PatternPair {
 public:
  /// The work in a block, where each row and each entry counts 1, and the most that it can be.
  static constexpr int kWork = 2 * kStretch;
  static constexpr int kMostWork = kWork + kWork / 4 + 2;

  PatternPair(const AnyArray& a, const AnyArray& b)
      : patterns_{sparse::Compressed(a), sparse::Compressed(b)} {}

  const sparse::Compressed& operator[](int operand) const { return patterns_[operand]; }
  [[nodiscard]] int64_t work() const { return weight(patterns_[kA].rows); }
  [[nodiscard]] int64_t block_count() const { return ceil_div(work(), kWork); }

  /// It is found from an earlier one. Throws Disorder where unsorted indices lead it astray.
  [[nodiscard]] Block block(int64_t number, const Block& earlier) const;

 private:
  [[nodiscard]] int64_t weight(int64_t row) const {
    return patterns_[kA].weight(row) + patterns_[kB].offsets[row];
  }
  [[nodiscard]] std::array<sparse::Cut, 2> cut(int64_t work, int64_t earlier_row) const;

  std::array<sparse::Compressed, 2> patterns_;
};

/// One thread's scratch for merging.
class Merger {
 public:
  /// Past this many runs of the vector kernel in a block, each is too short to gain anything.
  static constexpr int kMostRuns = 48;
  static constexpr int kMostWords = PatternPair::kMostWork / 63 + 1 + kMostRuns;

  Merger(const ElementwiseKernels& kernels, const PatternPair& pair)
      : kernels_(kernels), pair_(pair) {}

  /// Returns how many words it wrote.
  int merge(const Block& block, MergedWord* words);

 private:
  static constexpr int kRoom = PatternPair::kMostWork + 2 * kSlack;

  int merge_one_by_one(const Block& block, int rows, MergedWord* words) const;
  [[nodiscard]] int32_t* ends(int operand) const { return &ends_[int64_t{operand} * kRoom]; }

  const ElementwiseKernels& kernels_;
  const PatternPair& pair_;
  Buffer<int32_t> ends_{kRoom, 2};
  Buffer<int32_t> bases_{kRoom, 2};
  Buffer<int32_t> keys_{kRoom, 2};
  Buffer<int32_t> row_bases_{kRoom};
  int rows_with_bases_ = 0;
};

}  // namespace oarlock::cpu::elementwise
