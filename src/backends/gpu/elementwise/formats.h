// From one sparse pattern to another. Indices must have been checked.
#pragma once

#include <cstdint>

#include "backends/gpu/elementwise/arrays.h"
#include "backends/gpu/elementwise/radix_sort.h"
#include "backends/gpu/elementwise/sums.h"

namespace oarlock::gpu::elementwise {

struct FindLines {
  OARLOCK_DEVICE void operator()(int64_t item) const { to.set(item, lines.line_of(entries[item])); }

  Lines lines;
  Indices entries;
  Indices to;
};

/// The offsets of entries whose lines are sorted.
struct FindOffsets {
  OARLOCK_DEVICE void operator()(int64_t line) const {
    offsets.set(line, lines.lower_bound(0, entries, line));
  }

  Indices lines;
  int64_t entries;
  Indices offsets;
};

struct KeepMarked {
  OARLOCK_DEVICE void operator()(int64_t item) const {
    if (item <= from.count) to.offsets.set(item, marks_before[from.offsets[item]]);
    if (item == 0) kept.set(to.entries, from.entries);
    if (item >= from.entries || marks_before[item + 1] == marks_before[item]) return;
    to.indices.set(marks_before[item], from.indices[item]);
    kept.set(marks_before[item], item);
  }

  Lines from;
  const int64_t* marks_before;
  Lines to;
  Indices kept;
};

struct Selection {
  /// Its values are still to be written.
  Array array;
  /// The entry that each came from, and then the number of them all.
  Indices kept;
};

template <class Mark>
struct WriteMarks {
  OARLOCK_DEVICE void operator()(int64_t entry) const { marks[entry] = is_kept(entry) ? 1 : 0; }

  Mark is_kept;
  int64_t* marks;
};

/// The entries for which `is_kept` holds. It waits for their number.
template <class Mark>
Selection select_entries(const Job& job, const Lines& lines, const Mark& is_kept,
                         const Target& target) {
  auto* marks = scratch<int64_t>(job.call, lines.entries + 1);
  job.for_each(lines.entries, WriteMarks<Mark>{is_kept, marks});
  const int64_t count = scan_for_total(job, marks, lines.entries);
  Selection chosen{target.allocate(job, count), new_indices(job, count + 1, lines.is_wide())};
  job.for_each(lines.items(), KeepMarked{lines, marks, chosen.array.lines, chosen.kept});
  return chosen;
}

struct IsFirstOfRepeats {
  OARLOCK_DEVICE bool operator()(int64_t entry) const {
    return entry == 0 || indices[entry] != indices[entry - 1] || lines[entry] != lines[entry - 1];
  }

  Indices lines;
  Indices indices;
};

/// A copy that is sorted, with repeated entries added up.
inline Array put_in_order(const Job& job, const Array& array) {
  Lines lines = array.lines;
  const Keyed by_index = sorted_by_key(job, {lines.indices}, lines.entries, lines.length);
  const Keyed with_lines{new_indices(job, lines.entries, lines.is_wide()), by_index.entries};
  job.for_each(lines.entries, FindLines{lines, with_lines.entries, with_lines.keys});
  const Keyed by_line = sorted_by_key(job, with_lines, lines.entries, lines.count);
  lines.indices = picked(job, lines.indices, by_line.entries, lines.entries);

  const Selection firsts = select_entries(job, lines, IsFirstOfRepeats{by_line.keys, lines.indices},
                                          {array.storage, array.shape, lines.is_wide()});
  const int64_t count = firsts.array.lines.entries;
  sum_segments(job, array.values.source, lines.entries, element_count(array.values.shape, 1),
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

struct WriteRectangle {
  OARLOCK_DEVICE void operator()(int64_t item) const {
    if (item <= to.count) to.offsets.set(item, from.lines_before[item] * from.width);
    if (item < to.entries) to.indices.set(item, from.indices[item % from.width]);
  }

  Rectangle from;
  Lines to;
};

/// Its values are still to be written.
inline Array allocate_rectangle(const Job& job, const Rectangle& rectangle, const Target& target) {
  Array array = target.allocate(job, times(rectangle.height, rectangle.width));
  job.for_each(array.lines.items(), WriteRectangle{rectangle, array.lines});
  return array;
}

/// A matrix that has a sparse array's entries along one axis, and repeats them along the other.
inline Values entries_along(size_t axis, const Array& array, const Shape& shape) {
  Values values{array.values.source, shape, {{}, {}}};
  values.steps[axis].offset = 1;
  return values;
}

/// A compressed array's lines, repeated to fill these sizes, as the rows of a CSR matrix.
inline Array broadcast_lines(const Job& job, const Array& array, const Lines& sizes) {
  const Lines& lines = array.lines;
  const Shape shape{sizes.count, sizes.length};
  const bool has_rows = lines.count == shape[0];
  const bool has_columns = lines.length == shape[1];
  if (has_rows && has_columns) return array;
  Rectangle rectangle{shape[0], {}, lines.entries == 0 ? 0 : shape[1], {}};
  if (has_rows) rectangle = {lines.entries, lines.offsets, shape[1], {}};
  if (has_columns) rectangle = {shape[0], {}, lines.entries, lines.indices};
  Array whole = allocate_rectangle(job, rectangle, {Storage::kCsr, shape, lines.is_wide()});
  const Values values = has_rows || has_columns
                            ? entries_along(has_rows ? 0 : 1, array, rectangle.shape())
                            : broadcast(array.values, rectangle.shape());
  convert_into(job, values, whole.values.source);
  return whole;
}

inline Array csr_from_csc(const Job& job, const Array& array) {
  const Lines& lines = array.lines;
  Array csr = Target{Storage::kCsr, array.shape, lines.is_wide()}.allocate(job, lines.entries);
  const Keyed by_row = sorted_by_key(job, {lines.indices}, lines.entries, lines.length);
  job.for_each(lines.length + 1, FindOffsets{by_row.keys, lines.entries, csr.lines.offsets});
  job.for_each(lines.entries, FindLines{lines, by_row.entries, csr.lines.indices});
  convert_into(job, picked_rows(array.values, by_row.entries, lines.entries), csr.values.source);
  return csr;
}

inline Array csr_from_row_sparse(const Job& job, const Array& array) {
  const Lines& rows = array.lines;
  const int64_t entries = rows.entries * array.shape[1];
  const Lines lines = new_lines(job, {rows.length, array.shape[1], entries}, rows.is_wide());
  const Indices before = new_indices(job, rows.length + 1, rows.is_wide());
  job.for_each(rows.length + 1, FindOffsets{rows.indices, rows.entries, before});
  job.for_each(lines.items(), WriteRectangle{{rows.entries, before, lines.length, {}}, lines});
  return {Storage::kCsr, array.shape, lines, row_major(array.data(), job.dtype, {entries})};
}

/// Of a sparse array of up to two dimensions that is in order. A dense one stays as it is.
inline Array as_csr(const Job& job, const Array& array) {
  if (array.storage == Storage::kCsc) return csr_from_csc(job, array);
  return array.storage == Storage::kRowSparse ? csr_from_row_sparse(job, array) : array;
}

}  // namespace oarlock::gpu::elementwise
