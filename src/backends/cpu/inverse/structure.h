// Which entries of an inverse are zero only because of where the matrix has its zeros.
#pragma once

#include <cstdint>
#include <vector>

#include "ops/inverse/second_look/matrix.h"

namespace oarlock::cpu {

/// Each column is paired with a row that has an entry there. Row i of the inverse can then be
/// nonzero only at the rows that can be reached from column i, by going from a column to its row
/// and from a row to any column that it has.
class InverseStructure {
 public:
  explicit InverseStructure(int n);

  /// Sets those entries of y to zero. `a` must be regular.
  void clear_zeros(const second_look::Matrix& a, const second_look::Matrix& y);

 private:
  /// Returns whether the matrix has a zero.
  bool read(const second_look::Matrix& a);
  void pair_up();
  /// Sees each column that can be reached from a row, but stops to return one that has no pair.
  int search_from(int row);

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
