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
  [[nodiscard]] Block block(int64_t number, const Block& earlier) const {
    const auto from = cut(number * kWork, earlier[kA].to.row);
    const auto to = cut((number + 1) * kWork, from[kA].row);
    if (to[kA].entry < from[kA].entry || to[kB].entry < from[kB].entry) throw Disorder{};
    return {{{from[kA], to[kA]}, {from[kB], to[kB]}}};
  }

 private:
  [[nodiscard]] int64_t weight(int64_t row) const {
    return patterns_[kA].weight(row) + patterns_[kB].offsets[row];
  }

  [[nodiscard]] std::array<sparse::Cut, 2> cut(int64_t work, int64_t earlier_row) const {
    const sparse::Compressed& a = patterns_[kA];
    const sparse::Compressed& b = patterns_[kB];
    const int64_t farthest = std::min(a.rows, earlier_row + work - weight(earlier_row));
    const int64_t row = sparse::last_row_within(earlier_row, farthest, work,
                                                [&](int64_t tried) { return weight(tried); });
    int64_t in_a = a.offsets[row];
    int64_t in_b = b.offsets[row];
    const int64_t within = work - weight(row);
    if (row == a.rows || within <= kWork / 4) return {{{row, in_a}, {row, in_b}}};

    // How many of the row's first `within` entries, in merged order, are a's.
    const int64_t from_a =
        sparse::last_row_within(std::max<int64_t>(within - b.length(row), 0),
                                std::min(within, a.length(row)), 0, [&](int64_t tried) {
                                  return static_cast<int64_t>(a.indices[in_a + tried - 1] >
                                                              b.indices[in_b + within - tried]);
                                });
    in_a += from_a;
    in_b += within - from_a;
    const bool parts_twins =
        from_a > 0 && in_b < b.offsets[row + 1] && a.indices[in_a - 1] == b.indices[in_b];
    return {{{row, in_a}, {row, in_b + (parts_twins ? 1 : 0)}}};
  }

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
  int merge(const Block& block, MergedWord* words) {
    const int rows = block[kA].rows(pair_[kA]);
    if (block[kA].count() + block[kB].count() == 0) return 0;
    for (const int operand : {kA, kB}) {
      block[operand].find_row_ends(pair_[operand], ends(operand));
    }
    // The kernel sorts the numbers of cells, so a run has only as many rows as those can tell
    // apart.
    const int64_t columns = pair_[kA].columns;
    const auto run = static_cast<int>(std::min<int64_t>(kMostKeys / columns, kRoom));
    if (rows > run * kMostRuns) return merge_one_by_one(block, rows, words);
    for (; rows_with_bases_ < rows; ++rows_with_bases_) {
      row_bases_[rows_with_bases_] = static_cast<int32_t>(rows_with_bases_ % run * columns);
    }
    for (const int64_t operand : {kA, kB}) {
      kernels_.spread(row_bases_.data(), kInt32, ends(static_cast<int>(operand)), rows,
                      &bases_[operand * kRoom]);
    }
    // The next block is likely to be this thread's, and about as large.
    Upcoming upcoming(block[kA].count() + block[kB].count());
    for (const int operand : {kA, kB}) {
      const Stretch& own = block[operand];
      upcoming.add(pair_[operand].indices.strip().from(own.to.entry), own.count());
      upcoming.add(pair_[operand].offsets.strip().from(own.to.row), rows);
    }
    int count = 0;
    for (int row = 0; row < rows; row += run) {
      const auto source = [&](int operand) {
        const int first = row > 0 ? ends(operand)[row - 1] : 0;
        const int64_t own = int64_t{operand} * kRoom;
        return KeySource{pair_[operand].indices.strip().from(block[operand].from.entry + first),
                         &bases_[own + first], ends(operand)[std::min(row + run, rows) - 1] - first,
                         &keys_[own + kSlack]};
      };
      count += kernels_.merge(source(kA), source(kB), words + count, upcoming);
    }
    return count;
  }

 private:
  static constexpr int kRoom = PatternPair::kMostWork + 2 * kSlack;

  int merge_one_by_one(const Block& block, int rows, MergedWord* words) const {
    constexpr int64_t kPastAll = std::numeric_limits<int64_t>::max();
    int count = 0;
    MergedWord word{};
    std::array<int, 2> next{};
    for (int row = 0; row < rows; ++row) {
      const auto column = [&](int operand) {
        if (next[operand] == ends(operand)[row]) return kPastAll;
        return pair_[operand].indices[block[operand].from.entry + next[operand]];
      };
      while (next[kA] < ends(kA)[row] || next[kB] < ends(kB)[row]) {
        if (word.length >= 63) words[count++] = std::exchange(word, {});
        const auto takes_a = static_cast<int>(column(kA) <= column(kB));
        const auto takes_b = static_cast<int>(column(kB) <= column(kA));
        word.from_b |= static_cast<uint64_t>(takes_b) << (word.length + takes_a);
        word.twins |= static_cast<uint64_t>(takes_a & takes_b) << (word.length + 1);
        word.length += takes_a + takes_b;
        next[kA] += takes_a;
        next[kB] += takes_b;
      }
    }
    words[count++] = word;
    return count;
  }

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
