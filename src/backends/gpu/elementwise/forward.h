// Bringing any mix of storages and shapes to one of the traversals.
#pragma once

#include <vector>

#include "backends/gpu/elementwise/lookup.h"
#include "backends/gpu/elementwise/merge.h"
#include "backends/gpu/elementwise/operands.h"

namespace oarlock::gpu::elementwise {

/// For a result that is sparse.
inline Target target_for(const Array& a, const Array& b, const Shape& shape) {
  // Under more dimensions, a row-sparse array's rows are no longer the result's.
  const auto own = [&](const Array& array) {
    const bool is_turned =
        array.storage == Storage::kRowSparse && array.shape.size() < shape.size();
    return is_turned ? Storage::kCsr : array.storage;
  };
  const Storage first = own(a.is_sparse() ? a : b);
  const Storage second = own(b.is_sparse() ? b : a);
  return {first == second ? first : Storage::kCsr, shape, a.lines.is_wide() || b.lines.is_wide()};
}

inline void write_values(const Call& call, Operation operation, const Array& a, const Array& b,
                         const Array& out) {
  const Values x = values_at(call, a, out);
  combine_into(call, operation, x, values_at(call, b, out), out.data());
}

/// The rows of a row-sparse array, repeated up to `count`. Its values stay as they are.
inline Array with_rows(const Call& call, Array array, int64_t count) {
  if (array.lines.length == count) return array;
  const Lines all = new_lines(call, {1, count, array.lines.entries * count}, array.lines.is_wide());
  write_rectangle(call, {1, {}, all.entries, {}}, all);
  array.lines = all;
  return array;
}

/// A row-sparse result, whose values are still to be written.
inline Array find_rows(const Call& call, Operation operation, const Array& a, const Array& b,
                       const Target& target) {
  const int64_t count = target.shape[0];
  if (!a.is_sparse() || !b.is_sparse() || is_same_memory(a.lines, b.lines)) {
    return target.with_lines_of(call, with_rows(call, a.is_sparse() ? a : b, count).lines);
  }
  if (operation != Operation::kMultiply || a.shape[0] == b.shape[0]) {
    const Array first = with_rows(call, a, count);
    return merge(call, operation, first, with_rows(call, b, count), target);
  }
  // One row stands for all, so the product has the other's rows, or none.
  const Lines& full = (a.shape[0] == count ? a : b).lines;
  const Lines& single = (a.shape[0] == count ? b : a).lines;
  return target.with_lines_of(call, single.entries > 0 ? full : single);
}

/// Only a product may have the dense operand first, and that commutes.
inline Array scale_entries(const Call& call, Operation operation, const Array& sparse,
                           const Array& dense, const Target& target) {
  if (dense.values.source.dtype != call.dtype()) {
    Array out = target.with_lines_of(call, sparse.lines);
    combine_into(call, operation, sparse.values, values_at(call, dense, out), out.data());
    return out;
  }
  Array out = target.allocate(call, sparse.lines.entries);
  keep_pattern(call, operation, sparse, Across(dense.values, out), out);
  return out;
}

/// The product of lines of the result's sizes, and of a row or a column that is repeated.
inline Array multiply_by_repeated(const Call& call, const Array& full, const Array& repeated,
                                  const Target& target) {
  const Indices places =
      find_places(call, matrix_of(repeated.lines), matrix_of(full.lines), full.lines.entries);
  const auto is_found = [=] __device__(int64_t entry) { return places[entry] != kAbsent; };
  const Selection found = select_entries(call, full.lines, is_found, target);
  const int64_t count = found.array.lines.entries;
  combine_into(call, Operation::kMultiply, picked_rows(full.values, found.kept, count),
               picked_rows(repeated.values, picked(call, places, found.kept, count), count),
               found.array.data());
  return found.array;
}

/// The product of lines of one cell each, and of one line.
inline Array multiply_outer(const Call& call, const Array& column, const Array& row,
                            const Target& target) {
  const Rectangle both{column.lines.entries, column.lines.offsets, row.lines.entries,
                       row.lines.indices};
  Array out = allocate_rectangle(call, both, target);
  combine_into(call, Operation::kMultiply, entries_along(0, column, both.shape()),
               entries_along(1, row, both.shape()), out.data());
  return out;
}

/// The sparse operands' lines run the same way as the target's.
inline Array combine_compressed(const Call& call, Operation operation, const Array& a,
                                const Array& b, const Target& target) {
  const Lines sizes = lines_for(target.storage, target.shape, 0);
  const auto whole = [&](const Array& array) { return broadcast_lines(call, array, sizes); };
  if (!b.is_sparse()) return scale_entries(call, operation, whole(a), b, target);
  if (!a.is_sparse()) return scale_entries(call, operation, whole(b), a, target);
  if (is_same_memory(a.lines, b.lines)) {
    Array out = target.with_lines_of(call, a.lines);
    combine_into(call, operation, a.values, b.values, out.data());
    return out;
  }
  const auto is_full = [&](const Array& array) {
    return array.lines.count == sizes.count && array.lines.length == sizes.length;
  };
  if (operation != Operation::kMultiply || (is_full(a) && is_full(b))) {
    const Array first = whole(a);
    return merge(call, operation, first, whole(b), target);
  }
  // Repeating an operand would cost far more than the product has entries.
  if (is_full(a)) return multiply_by_repeated(call, a, b, target);
  if (is_full(b)) return multiply_by_repeated(call, b, a, target);
  return a.lines.count == sizes.count ? multiply_outer(call, a, b, target)
                                      : multiply_outer(call, b, a, target);
}

inline Array sparse_result(const Call& call, Operation operation, const Array& a, const Array& b,
                           const Target& target) {
  if (target.storage == Storage::kCsc) return combine_compressed(call, operation, a, b, target);
  if (target.storage == Storage::kCsr) {
    const Array first = as_csr(call, a);
    return combine_compressed(call, operation, first, as_csr(call, b), target);
  }
  Array out = find_rows(call, operation, a, b, target);
  write_values(call, operation, a, b, out);
  return out;
}

inline void run_forward(const Call& call, Operation operation) {
  const std::vector<Array> operands = read_operands(call, {"a", "b"});
  const Array& a = operands[0];
  const Array& b = operands[1];
  const OarlockArgument& out = call.raw_output("out");
  if (storage_of(out) == Storage::kDense) {
    return write_values(call, operation, a, b, dense_array(values_of(out.parts[0])));
  }
  Target target = target_for(a, b, shape_of(out));
  target.output = "out";
  sparse_result(call, operation, a, b, target);
}

}  // namespace oarlock::gpu::elementwise
