// The kernels of multiply.cc.
#pragma once

namespace opencl {

inline constexpr const char* kMultiplySource = R"(
typedef struct { long rows, columns, width, by_columns; } Grid;
typedef struct { long rows, columns, entries, entry_stride; Layout layout; } Operand;

/// The first of the sorted pairs whose key is at least `key`.
long lower_bound(global const long2* pairs, long count, long key) {
  long first = 0;
  while (first < count) {
    const long middle = (first + count) / 2;
    if (pairs[middle].x < key) first = middle + 1; else count = middle;
  }
  return first;
}

long key_in(const Operand* own, long row, long column) {
  return (own->rows == 1 ? 0 : row) * own->columns + (own->columns == 1 ? 0 : column);
}

kernel void check_offsets(long count, long entries, TENSOR(offsets), global int* faults) {
  const long line = get_global_id(0);
  if (line >= count) return;
  const long offset = get_whole(AT(offsets), line);
  const bool rises = line == 0 ? offset == 0 : offset >= get_whole(AT(offsets), line - 1);
  if (!rises || (line == count - 1 && offset != entries)) atomic_min(&faults[0], (int)line);
}

/// Makes a pair (key, entry) of each entry. Whatever the offsets are, it stays in bounds.
kernel void list_entries(long entries, long lines, long limit, long line_step, long index_step,
                         TENSOR(offsets), TENSOR(indices), global long2* pairs, global int* faults) {
  const long entry = get_global_id(0);
  if (entry >= entries) return;
  long line = 0;
  for (long end = lines; end - line > 1;) {
    const long middle = (line + end) / 2;
    if (get_whole(AT(offsets), middle) <= entry) line = middle; else end = middle;
  }
  const long index = get_whole(AT(indices), entry);
  if (index < 0 || index >= limit) atomic_min(&faults[1], (int)entry);
  pairs[entry] = (long2)(line * line_step + index * index_step, entry);
}

/// A step of a bitonic sort in which every exchange is upward, so that any count will do.
kernel void sort_step(long count, long flip, global long2* pairs) {
  const long own = get_global_id(0), other = own ^ flip;
  if (own > other || other >= count) return;
  const long2 a = pairs[own], b = pairs[other];
  if (a.x < b.x || (a.x == b.x && a.y < b.y)) return;
  pairs[own] = b;
  pairs[other] = a;
}

/// Spreads the leader's entries over the places that they broadcast to, and keeps those that the
/// other operand has too. They come out in no order.
kernel void find_places(long count, Grid grid, Operand leader, global const long2* own_pairs,
                        Operand other, global const long2* other_pairs, global long2* places,
                        global int* found) {
  const long item = get_global_id(0);
  if (item >= count) return;
  const long entry = item % leader.entries, copy = item / leader.entries;
  const long key = own_pairs[entry].x;
  if (entry > 0 && own_pairs[entry - 1].x == key) return;
  const long across = leader.columns == 1 ? grid.columns : 1;
  const long row = key / leader.columns + copy / across;
  const long column = key % leader.columns + copy % across;
  if (other_pairs != 0) {
    const long wanted = key_in(&other, row, column);
    const long first = lower_bound(other_pairs, other.entries, wanted);
    if (first == other.entries || other_pairs[first].x != wanted) return;
  }
  const long position = row * grid.columns + column;
  places[atomic_inc(found)] = (long2)(grid.by_columns ? column * grid.rows + row : position, position);
}

kernel void write_indices(long entries, long length, global const long2* places, TENSOR(indices)) {
  const long entry = get_global_id(0);
  if (entry < entries) set_whole(AT(indices), entry, places[entry].x % length);
}

kernel void write_offsets(long count, long length, long entries, global const long2* places,
                          TENSOR(offsets)) {
  const long line = get_global_id(0);
  if (line < count) set_whole(AT(offsets), line, lower_bound(places, entries, line * length));
}

typedef struct { ulong whole; double2 number; } Value;

/// An operand's value at a cell of the result, in the result's precision. Repeats add up.
Value value_at(const Operand* own, global const long2* pairs, global char* data, long type,
               const Grid* grid, long cell, long result_type) {
  const long position = cell / grid->width, offset = offset_in(&own->layout, cell);
  const long key = key_in(own, position / grid->columns, position % grid->columns);
  const long first = pairs != 0 ? lower_bound(pairs, own->entries, key) : 0;
  const long end = pairs != 0 ? lower_bound(pairs, own->entries, key + 1) : 1;
  Value value = {0, (double2)(-0.0)};
  for (long pair = first; pair < end; ++pair) {
    const long place = offset + (pairs != 0 ? pairs[pair].y * own->entry_stride : 0);
    if (is_whole(result_type)) value.whole += get_whole(data, type, place);
    else value.number += get_complex(data, type, place);
  }
  if (result_type == FLOAT + 32 || result_type == COMPLEX + 64) {
    value.number = convert_double2(convert_float2(value.number));
  }
  return value;
}

kernel void write_values(long count, Grid grid, global const long2* places, Operand a,
                         global const long2* a_pairs, TENSOR(a), Operand b,
                         global const long2* b_pairs, TENSOR(b), TENSOR(out)) {
  const long item = get_global_id(0);
  if (item >= count) return;
  const long cell = places != 0 ? places[item / grid.width].y * grid.width + item % grid.width : item;
  const Value x = value_at(&a, a_pairs, AT(a), &grid, cell, out_type);
  const Value y = value_at(&b, b_pairs, AT(b), &grid, cell, out_type);
  if (is_whole(out_type)) set_whole(AT(out), item, x.whole * y.whole);
  else if (out_type > COMPLEX) set_complex(AT(out), item, times(x.number, y.number));
  else set_real(AT(out), item, x.number.x * y.number.x);
}
)";

}  // namespace opencl
