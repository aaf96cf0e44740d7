// From one sparse pattern to another. Indices must have been checked.
#pragma once

#include <cstdint>

#include "backends/gpu/elementwise/arrays.h"
#include "backends/gpu/elementwise/radix_sort.h"
#include "backends/gpu/elementwise/sums.h"

namespace oarlock::gpu::elementwise {

/// The line of each of `entries`, which lists all those of `lines` in some order.
inline void find_lines(const Call& call, const Lines& lines, Indices entries, Indices to) {
  call.for_each(lines.entries,
                [=] __device__(int64_t item) { to.set(item, lines.line_of(entries[item])); });
}

/// For each number up to the lines' length, how many of `sorted`, their indices, are below it.
inline void find_offsets(const Call& call, const Lines& lines, Indices sorted, Indices offsets) {
  call.for_each(lines.length + 1, [=] __device__(int64_t index) {
    offsets.set(index, sorted.lower_bound(0, lines.entries, index));
  });
}

struct Selection {
  /// Its values are still to be written.
  Array array;
  /// The entry that each came from, and then the number of them all.
  Indices kept;
};

/// The entries for which `is_kept` holds. It waits for their number.
template <class Mark>
Selection select_entries(const Call& call, const Lines& lines, const Mark& is_kept,
                         const Target& target) {
  auto* marks = call.room<int64_t>(lines.entries + 1);
  call.for_each(lines.entries,
                [=] __device__(int64_t entry) { marks[entry] = is_kept(entry) ? 1 : 0; });
  const int64_t count = scan_for_total(call, marks, lines.entries);
  const Array array = target.allocate(call, count);
  const Lines& to = array.lines;
  const Indices kept = new_indices(call, count + 1, lines.is_wide());
  call.for_each(lines.items(), [=] __device__(int64_t item) {
    if (item <= lines.count) to.offsets.set(item, marks[lines.offsets[item]]);
    if (item == 0) kept.set(to.entries, lines.entries);
    if (item >= lines.entries || marks[item + 1] == marks[item]) return;
    to.indices.set(marks[item], lines.indices[item]);
    kept.set(marks[item], item);
  });
  return {array, kept};
}

/// A copy that is sorted, with repeated entries added up.
inline Array put_in_order(const Call& call, const Array& array) {
  Lines lines = array.lines;
  const Keyed by_index = sorted_by_key(call, {lines.indices}, lines.entries, lines.length);
  const Keyed with_lines{new_indices(call, lines.entries, lines.is_wide()), by_index.entries};
  find_lines(call, lines, with_lines.entries, with_lines.keys);
  const Keyed by_line = sorted_by_key(call, with_lines, lines.entries, lines.count);
  lines.indices = picked(call, lines.indices, by_line.entries, lines.entries);

  const auto is_first_of_repeats = [=] __device__(int64_t entry) {
    return entry == 0 || lines.indices[entry] != lines.indices[entry - 1] ||
           by_line.keys[entry] != by_line.keys[entry - 1];
  };
  const Selection firsts = select_entries(call, lines, is_first_of_repeats,
                                          {array.storage, array.shape, lines.is_wide()});
  const int64_t count = firsts.array.lines.entries;
  sum_segments(call, array.values.source, lines.entries, element_count(array.values.shape, 1),
               by_line.entries, {count, lines.entries - count + 1, firsts.kept},
               firsts.array.values.source);
  return firsts.array;
}

/// Some lines that all store the same indices.
struct Rectangle {
  [[nodiscard]] Shape shape() const { return {height, width}; }

  int64_t height;
  /// For each line, how many of them come before it.
  Indices lines_before;
  int64_t width;
  Indices indices;
};

inline void write_rectangle(const Call& call, const Rectangle& from, const Lines& to) {
  call.for_each(to.items(), [=] __device__(int64_t item) {
    if (item <= to.count) to.offsets.set(item, from.lines_before[item] * from.width);
    if (item < to.entries) to.indices.set(item, from.indices[item % from.width]);
  });
}

/// Its values are still to be written.
inline Array allocate_rectangle(const Call& call, const Rectangle& rectangle,
                                const Target& target) {
  Array array = target.allocate(call, times(rectangle.height, rectangle.width));
  write_rectangle(call, rectangle, array.lines);
  return array;
}

/// A matrix that has a sparse array's entries along one axis, and repeats them along the other.
inline Values entries_along(size_t axis, const Array& array, const Shape& shape) {
  Values values{array.values.source, shape, {{}, {}}};
  values.steps[axis].offset = 1;
  return values;
}

/// A compressed array's lines, repeated to fill these sizes, as the rows of a CSR matrix.
inline Array broadcast_lines(const Call& call, const Array& array, const Lines& sizes) {
  const Lines& lines = array.lines;
  const Shape shape{sizes.count, sizes.length};
  const bool has_rows = lines.count == shape[0];
  const bool has_columns = lines.length == shape[1];
  if (has_rows && has_columns) return array;
  Rectangle rectangle{shape[0], {}, lines.entries == 0 ? 0 : shape[1], {}};
  if (has_rows) rectangle = {lines.entries, lines.offsets, shape[1], {}};
  if (has_columns) rectangle = {shape[0], {}, lines.entries, lines.indices};
  Array whole = allocate_rectangle(call, rectangle, {Storage::kCsr, shape, lines.is_wide()});
  const Values values = has_rows || has_columns
                            ? entries_along(has_rows ? 0 : 1, array, rectangle.shape())
                            : broadcast(array.values, rectangle.shape());
  convert_into(call, values, whole.values.source);
  return whole;
}

inline Array csr_from_csc(const Call& call, const Array& array) {
  const Lines& lines = array.lines;
  Array csr = Target{Storage::kCsr, array.shape, lines.is_wide()}.allocate(call, lines.entries);
  const Keyed by_row = sorted_by_key(call, {lines.indices}, lines.entries, lines.length);
  find_offsets(call, lines, by_row.keys, csr.lines.offsets);
  find_lines(call, lines, by_row.entries, csr.lines.indices);
  convert_into(call, picked_rows(array.values, by_row.entries, lines.entries), csr.values.source);
  return csr;
}

inline Array csr_from_row_sparse(const Call& call, const Array& array) {
  const Lines& rows = array.lines;
  const int64_t entries = rows.entries * array.shape[1];
  const Lines lines = new_lines(call, {rows.length, array.shape[1], entries}, rows.is_wide());
  const Indices before = new_indices(call, rows.length + 1, rows.is_wide());
  find_offsets(call, rows, rows.indices, before);
  write_rectangle(call, {rows.entries, before, lines.length, {}}, lines);
  return {Storage::kCsr, array.shape, lines, row_major(array.data(), call.dtype(), {entries})};
}

/// Of a sparse array of up to two dimensions that is in order. A dense one stays as it is.
inline Array as_csr(const Call& call, const Array& array) {
  if (array.storage == Storage::kCsc) return csr_from_csc(call, array);
  return array.storage == Storage::kRowSparse ? csr_from_row_sparse(call, array) : array;
}

}  // namespace oarlock::gpu::elementwise
