// One array's values at the cells that another stores. Both are in order.
#pragma once

#include <cstdint>

#include "backends/gpu/elementwise/keep_pattern.h"

namespace oarlock::gpu::elementwise {

/// Cells are numbered line by line. A thread finds the entries of 64 of them.
inline const DirectoryWord* directory_of(const Call& call, const Lines& lines) {
  const int64_t count = ceil_div(lines.count * lines.length, DirectoryWord::kCells);
  auto* words = call.room<DirectoryWord>(count);
  call.for_each(count, [=] __device__(int64_t item) {
    const int64_t first = item * DirectoryWord::kCells;
    int64_t line = first / lines.length;
    // The bit that the line's index 0 has, or would have.
    int64_t origin = line * lines.length - first;
    int64_t entry =
        lines.indices.lower_bound(lines.offsets[line], lines.offsets[line + 1], -origin);
    uint64_t stored = 0;
    OARLOCK_ROLLED
    for (; line < lines.count && origin < DirectoryWord::kCells; ++line, origin += lines.length) {
      OARLOCK_ROLLED
      for (const int64_t end = lines.offsets[line + 1]; entry < end; ++entry) {
        const int64_t bit = origin + lines.indices[entry];
        if (bit >= DirectoryWord::kCells) break;
        stored |= uint64_t{1} << bit;
      }
    }
    words[item] = {stored, entry};
  });
  return words;
}

/// An array at every cell of `shape`. A sparse one's directory takes 2 bits for each of its cells.
inline Values at_every_cell(const Call& call, const Array& array, const Shape& shape) {
  if (!array.is_sparse() || element_count(shape) == 0) return broadcast(array.values, shape);
  const Lines& lines = array.lines;
  Values values = picked_rows(array.values, {}, lines.length);
  values.source.directory = directory_of(call, lines);
  if (array.storage != Storage::kRowSparse) {
    const Place along{0, 1};
    const Place across{0, lines.length};
    const bool by_rows = array.storage == Storage::kCsr;
    values = {values.source,
              padded(array.shape, 2),
              {by_rows ? across : along, by_rows ? along : across}};
  }
  return broadcast(values, shape);
}

/// Between the cells of a sparse matrix and the places of its values.
struct SparseMatrix {
  [[nodiscard]] OARLOCK_DEVICE Cell cell_of(int64_t place) const {
    if (storage == Storage::kRowSparse) return {lines.indices[place / columns], place % columns};
    const int64_t line = lines.line_of(place);
    const int64_t index = lines.indices[place];
    return storage == Storage::kCsr ? Cell{line, index} : Cell{index, line};
  }

  /// A size of 1 broadcasts.
  [[nodiscard]] OARLOCK_DEVICE int64_t place_of(const Cell& cell) const {
    const int64_t row = rows == 1 ? 0 : cell.row;
    const int64_t column = columns == 1 ? 0 : cell.column;
    if (storage == Storage::kCsr) return lines.find(row, column);
    if (storage == Storage::kCsc) return lines.find(column, row);
    const int64_t entry = lines.find(0, row);
    return entry == kAbsent ? kAbsent : entry * columns + column;
  }

  Storage storage;
  int64_t rows;
  int64_t columns;
  Lines lines;
};

inline SparseMatrix matrix_of(const Array& array) {
  const Shape shape = padded(array.shape, 2);
  return {array.storage, shape[0], shape[1], array.lines};
}

inline SparseMatrix matrix_of(const Lines& lines) {
  return {Storage::kCsr, lines.count, lines.length, lines};
}

/// Where `searched` keeps the cell of each of the `count` values of `wanted`.
template <class Matrix>
Indices find_places(const Call& call, const Matrix& searched, const SparseMatrix& wanted,
                    int64_t count) {
  auto* places = call.room<int64_t>(count);
  call.for_each(count, [=] __device__(int64_t item) {
    places[item] = searched.place_of(wanted.cell_of(item));
  });
  return {places, true};
}

inline Values dense_at_entries(const Call& call, const Values& dense, const Array& frame) {
  const int64_t entries = frame.lines.entries;
  if (frame.storage == Storage::kRowSparse) {
    return picked_rows(broadcast(dense, frame.shape), frame.lines.indices, entries);
  }
  const Across across(dense, frame);
  if (across.line_stride == 0) {
    return picked_rows({dense.source, {0}, {{across.index_stride}}}, frame.lines.indices, entries);
  }
  if (dense.source.dtype != call.dtype()) {
    return picked_elements(dense.source, find_places(call, across, matrix_of(frame.lines), entries),
                           {entries});
  }
  const Array gathered = dense_array(new_values(call, call.dtype(), {entries}));
  keep_pattern(call, Operation::kSecond, frame, across, gathered);
  return gathered.values;
}

/// In the shape of the values of `frame`, to whose own shape the array broadcasts.
inline Values values_at(const Call& call, const Array& array, const Array& frame) {
  if (!frame.is_sparse()) return at_every_cell(call, array, frame.shape);
  if (!array.is_sparse()) return dense_at_entries(call, array.values, frame);
  const Shape& stored = frame.values.shape;
  if (array.storage == frame.storage && is_same_memory(array.lines, frame.lines)) {
    return broadcast(array.values, stored);
  }
  if (array.storage == Storage::kRowSparse && frame.storage == Storage::kRowSparse) {
    const Indices rows =
        find_places(call, matrix_of(array.lines), matrix_of(frame.lines), stored[0]);
    return picked_rows(broadcast(array.values, stored), rows, stored[0]);
  }
  const Indices places =
      find_places(call, matrix_of(array), matrix_of(frame), element_count(stored));
  return picked_elements(array.values.source, places, stored);
}

}  // namespace oarlock::gpu::elementwise
