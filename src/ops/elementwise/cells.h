// Any array with every cell written out: the form that the reference works on.
#pragma once

#include <complex>
#include <cstdint>
#include <vector>

#include "core/sparse/checks.h"
#include "oarlock/operator.h"

namespace oarlock::elementwise {

struct Cell {
  bool is_stored = false;
  uint64_t whole = 0;  ///< the value, in a call on integers
  std::complex<double> value{};
};

struct Cells {
  explicit Cells(const Dims& shape);
  /// With each entry rounded to `dtype`, and repeats added up.
  Cells(const sparse::Subject& subject, const AnyArray& array, DType dtype);

  [[nodiscard]] AnyArray to_array(const TensorType& type) const;

  Dims shape;
  std::vector<Cell> all;
  /// For row-sparse storage, where even a row of no cells may be stored or not.
  std::vector<bool> stored_rows;
};

}  // namespace oarlock::elementwise
