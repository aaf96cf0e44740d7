// Which entries of an inverse are zero only because of where the matrix has its zeros.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "ops/inverse/second_look/matrix.h"

namespace oarlock::cpu {

/// Each column is paired with a row that has an entry there. Row i of the inverse can then be
/// nonzero only at the rows that can be reached from column i, by going from a column to its row
/// and from a row to any column that it has.
class InverseStructure {
 public:
  explicit InverseStructure(int n)
      : n_(n),
        words_(ceil_div(n, 64)),
        entries_(n * words_),
        seen_(words_),
        row_of_(n),
        column_of_(n),
        seen_from_(n) {}

  /// Sets those entries of y to zero. `a` must be regular.
  void clear_zeros(const second_look::Matrix& a, const second_look::Matrix& y) {
    if (!read(a)) return;
    pair_up();
    for (int row = 0; row < n_; ++row) {
      search_from(row_of_[row]);
      for (int column = 0; column < n_; ++column) {
        const int pair = column_of_[column];
        if ((seen_[pair / 64] >> pair % 64 & 1) != 0) continue;
        for (int part = 0; part < y.parts; ++part) {
          y.set(row, column, part, 0);
        }
      }
    }
  }

 private:
  /// Returns whether the matrix has a zero.
  bool read(const second_look::Matrix& a) {
    bool has_zero = false;
    std::fill(entries_.begin(), entries_.end(), 0);
    for (int row = 0; row < n_; ++row) {
      for (int column = 0; column < n_; ++column) {
        const bool is_zero = a.size(row, column) == 0;
        entries_[row * words_ + column / 64] |= uint64_t{is_zero ? 0U : 1U} << column % 64;
        has_zero = has_zero || is_zero;
      }
    }
    return has_zero;
  }

  void pair_up() {
    std::fill(row_of_.begin(), row_of_.end(), kNone);
    std::fill(column_of_.begin(), column_of_.end(), kNone);
    for (int row = 0; row < n_; ++row) {
      // Each row on the way to a free column takes the next column, and frees its own.
      for (int column = search_from(row); column != kNone;) {
        row_of_[column] = seen_from_[column];
        column = std::exchange(column_of_[seen_from_[column]], column);
      }
    }
  }

  /// Sees each column that can be reached from a row, but stops to return one that has no pair.
  int search_from(int row) {
    std::fill(seen_.begin(), seen_.end(), 0);
    queue_.assign(1, row);
    for (size_t place = 0; place < queue_.size() && std::ssize(queue_) <= n_; ++place) {
      const int from = queue_[place];
      for (int word = 0; word < words_; ++word) {
        uint64_t fresh = entries_[from * words_ + word] & ~seen_[word];
        for (seen_[word] |= fresh; fresh != 0; fresh &= fresh - 1) {
          const int column = word * 64 + std::countr_zero(fresh);
          seen_from_[column] = from;
          if (row_of_[column] == kNone) return column;
          queue_.push_back(row_of_[column]);
        }
      }
    }
    return kNone;
  }

  static constexpr int kNone = -1;

  int n_;
  int64_t words_;
  /// A bit for each entry that is not zero.
  std::vector<uint64_t> entries_;
  std::vector<uint64_t> seen_;
  std::vector<int> row_of_;
  std::vector<int> column_of_;
  /// The row from which each column was seen.
  std::vector<int> seen_from_;
  std::vector<int> queue_;
};

}  // namespace oarlock::cpu
