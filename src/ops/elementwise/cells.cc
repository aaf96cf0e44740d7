#include "ops/elementwise/cells.h"

#include <array>

#include "core/layout.h"
#include "core/sparse/indices.h"

namespace oarlock::elementwise {

Cells::Cells(const Dims& shape)
    : shape(shape), all(element_count(shape)), stored_rows(shape.size() > 0 ? shape[0] : 1) {}

Cells::Cells(const sparse::Subject& subject, const AnyArray& array, DType dtype)
    : Cells(array.shape()) {
  const AnyArray plain = sparse::checked(subject, array);
  const Tensor values =
      converted(converted(array.values(), dtype), is_inexact(dtype) ? kComplex128 : kInt64);
  const auto store = [&](int64_t cell, int64_t entry) {
    all[cell].is_stored = true;
    if (is_inexact(dtype)) {
      all[cell].value += values.data<std::complex<double>>()[entry];
    } else {
      all[cell].whole += values.data<int64_t>()[entry];
    }
  };
  if (array.storage() == Storage::kDense) {
    for (int64_t cell = 0; cell < std::ssize(all); ++cell) {
      store(cell, cell);
    }
  } else if (array.storage() == Storage::kRowSparse) {
    const int64_t width = element_count(shape.slice(1, shape.size()));
    for (int64_t place = 0; place < plain.indices().size(); ++place) {
      const int64_t row = sparse::Indices(plain.indices())[place];
      stored_rows[row] = true;
      for (int64_t column = 0; column < width; ++column) {
        store(row * width + column, place * width + column);
      }
    }
  } else {
    const sparse::Compressed pattern(plain);
    const bool by_rows = array.storage() == Storage::kCsr;
    for (int64_t line = 0; line < pattern.rows; ++line) {
      for (int64_t entry = pattern.offsets[line]; entry < pattern.offsets[line + 1]; ++entry) {
        const int64_t index = pattern.indices[entry];
        store(by_rows ? line * pattern.columns + index : index * pattern.rows + line, entry);
      }
    }
  }
}

AnyArray Cells::to_array(const TensorType& type) const {
  std::vector<int64_t> offsets{0};
  std::vector<int64_t> indices;
  std::vector<uint64_t> wholes;
  std::vector<std::complex<double>> values;
  const auto keep = [&](const Cell& cell) {
    wholes.push_back(cell.whole);
    values.push_back(cell.value);
  };
  Dims stored = shape;
  if (type.storage == Storage::kDense) {
    std::for_each(all.begin(), all.end(), keep);
  } else if (type.storage == Storage::kRowSparse) {
    const int64_t width = element_count(shape.slice(1, shape.size()));
    for (int64_t row = 0; row < shape[0]; ++row) {
      if (!stored_rows[row]) continue;
      indices.push_back(row);
      std::for_each_n(all.begin() + row * width, width, keep);
    }
    stored[0] = std::ssize(indices);
  } else {
    const bool by_rows = type.storage == Storage::kCsr;
    const int64_t rows = shape.size() == 2 ? shape[0] : 1;
    const int64_t columns = shape[shape.size() - 1];
    for (int64_t line = 0; line < (by_rows ? rows : columns); ++line) {
      for (int64_t index = 0; index < (by_rows ? columns : rows); ++index) {
        const Cell& cell = all[by_rows ? line * columns + index : index * columns + line];
        if (!cell.is_stored) continue;
        indices.push_back(index);
        keep(cell);
      }
      offsets.push_back(std::ssize(indices));
    }
    stored = {std::ssize(indices)};
  }
  const Tensor numbers = converted(
      is_inexact(type.dtype) ? TensorView(values, stored) : TensorView(wholes, stored), type.dtype);
  if (type.storage == Storage::kDense) return numbers;
  return {type.storage, converted(offsets, kInt64), converted(indices, kInt64), numbers, shape};
}

}  // namespace oarlock::elementwise
