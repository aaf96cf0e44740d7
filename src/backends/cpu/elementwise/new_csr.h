// A CSR result that threads fill, a stretch of rows at a time.
#pragma once

#include "backends/cpu/elementwise/stretches.h"

namespace oarlock::cpu::elementwise {

struct NewCsr {
  NewCsr(const Dims& shape, int64_t entries, DType index_model, DType dtype)
      : shape(shape),
        values(dtype, {entries}),
        columns(sparse::index_type(index_model, shape, entries), {entries}),
        offsets(columns.dtype(), {shape[0] + 1}) {
    std::fill_n(offsets.bytes(), offsets.dtype().bytes(), std::byte{});
  }

  /// For the whole rows of an operand's stretch. `ends` count from entry `first`.
  void set_row_ends(const Stretch& stretch, const int32_t* ends, int64_t first) const {
    const auto write = [=, rows = stretch.whole_rows()]<class Index>(Index* to) {
      for (int row = 0; row < rows; ++row) {
        to[row] = static_cast<Index>(first + ends[row]);
      }
    };
    void* to = Strip(offsets).from(stretch.from.row + 1).writable();
    if (offsets.dtype() == kInt32) return write(static_cast<int32_t*>(to));
    write(static_cast<int64_t*>(to));
  }

  [[nodiscard]] AnyArray array() const { return {Storage::kCsr, offsets, columns, values, shape}; }

  Dims shape;
  Tensor values;
  Tensor columns;
  Tensor offsets;
};

}  // namespace oarlock::cpu::elementwise
