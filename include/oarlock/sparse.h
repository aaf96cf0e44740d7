// Sparse arrays, over the caller's memory or their own.
//
//   std::vector<int32_t> offsets{0, 1, 3}, columns{2, 0, 1};
//   std::vector<float> values{5, 6, 7};
//   const Csr counts(offsets, columns, values, {2, 3});
//
// Indices are integers of any width, in any order, and repeated entries add up. They are checked
// when the array is made and, since their memory may change, by every call that reads them.
#pragma once

#include "oarlock/any_array.h"
#include "oarlock/export.h"
#include "oarlock/tensor.h"

namespace oarlock {

/// Compressed rows: row i has the entries from offsets[i] up to offsets[i + 1].
class OARLOCK_API Csr : public AnyArray {
 public:
  /// `shape` is [rows, columns], or [columns] for a vector, which has one row.
  Csr(const Elements& offsets, const Elements& columns, const Elements& values, const Dims& shape);

  /// Any matrix or vector in this storage. Of a dense one, it stores what is not zero.
  explicit Csr(const AnyArray& array);

  /// Entry i is values[i], at (rows[i], columns[i]).
  static Csr from_coordinates(const TensorView& rows, const TensorView& columns,
                              const TensorView& values, const Dims& shape);

  [[nodiscard]] const Elements& columns() const { return indices(); }
};

/// Compressed columns: the parts of its transpose's Csr.
class OARLOCK_API Csc : public AnyArray {
 public:
  Csc(const Elements& offsets, const Elements& rows, const Elements& values, const Dims& shape);

  [[nodiscard]] const Elements& rows() const { return indices(); }
};

/// Some whole rows of an array of any rank: row rows[i] is values[i].
class OARLOCK_API RowSparse : public AnyArray {
 public:
  RowSparse(const Elements& rows, const Elements& values, const Dims& shape);

  /// Any array in this storage. It stores the rows that have an entry or, if dense, are not zero.
  explicit RowSparse(const AnyArray& array);

  [[nodiscard]] const Elements& rows() const { return indices(); }
};

}  // namespace oarlock
