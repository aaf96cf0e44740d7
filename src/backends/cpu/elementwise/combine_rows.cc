// Row-sparse results.
#include "backends/cpu/elementwise/traversals.h"
#include "core/layout.h"
#include "core/sparse/formats.h"

namespace oarlock::cpu::elementwise {
namespace {

/// Calls `take(place, row)` with each row of the result, and returns how many there are.
template <class Take>
int64_t merge_rows(bool is_union, const Elements& first, const Elements& second, Take take) {
  const sparse::Indices a(first);
  const sparse::Indices b(second);
  const int64_t a_count = first.size();
  const int64_t b_count = second.size();
  int64_t in_a = 0;
  int64_t in_b = 0;
  int64_t count = 0;
  while (in_a < a_count && in_b < b_count) {
    const int64_t x = a[in_a];
    const int64_t y = b[in_b];
    if (is_union || x == y) take(count++, std::min(x, y));
    in_a += static_cast<int64_t>(x <= y);
    in_b += static_cast<int64_t>(y <= x);
  }
  while (is_union && (in_a < a_count || in_b < b_count)) {
    take(count++, in_a < a_count ? a[in_a++] : b[in_b++]);
  }
  return count;
}

/// Two lists of rows, whose union or intersection the result stores.
std::array<Elements, 2> rows_to_merge(const Job& job, const AnyArray& a, const AnyArray& b) {
  const auto has_all = [&](const AnyArray& array) {
    return !array.is_sparse() || (array.shape()[0] != job.shape[0] && array.indices().size() > 0);
  };
  const auto rows_of = [&](const AnyArray& array) {
    return sparse::broadcast(array, job.shape).indices();
  };
  if (job.traversal == Traversal::kUnion || !(has_all(a) || has_all(b))) {
    return {rows_of(a), rows_of(b)};
  }
  const Elements rows = rows_of(!b.is_sparse() || !has_all(a) ? a : b);
  return {rows, rows};
}

Elements result_rows(const Job& job, const AnyArray& a, const AnyArray& b) {
  const std::array<Elements, 2> lists = rows_to_merge(job, a, b);
  const bool is_union = job.traversal == Traversal::kUnion;
  if (job.out) {
    const sparse::Indices given(job.out->indices());
    const int64_t stored = job.out->indices().size();
    const auto compare = [&](int64_t place, int64_t row) {
      if (place >= stored || given[place] != row) refuse_pattern_of_out(job.who);
    };
    if (merge_rows(is_union, lists[kA], lists[kB], compare) != stored) {
      refuse_pattern_of_out(job.who);
    }
    return job.out->indices();
  }
  const DType index = sparse::index_type(sparse::index_type(a, b), {job.shape[0]}, 0);
  if (same_elements(lists[kA], lists[kB])) return converted(lists[kA], index);
  const Tensor room(kInt64, {lists[kA].size() + lists[kB].size()});
  const int64_t count =
      merge_rows(is_union, lists[kA], lists[kB],
                 [rows = room.data<int64_t>()](int64_t place, int64_t row) { rows[place] = row; });
  return converted(room.with_layout({count}, {1}), index);
}

}  // namespace

AnyArray combine_rows(const Job& job, const AnyArray& a, const AnyArray& b) {
  const Elements rows = result_rows(job, a, b);
  const Dims stored = with_rows(job.shape, rows.size());
  const Elements values = job.out ? job.out->values() : Elements(Tensor(job.dtype, stored));
  const auto walked = [&](const AnyArray& array) {
    // An operand's rows hold the result's, or lie within them, so a count tells if they are equal.
    const bool has_these_rows = array.is_sparse() && array.shape()[0] == job.shape[0] &&
                                array.indices().size() == rows.size();
    return has_these_rows ? Walked{array.values()} : Walked{array, &rows};
  };
  combine_lines(job, stored, {values}, walked(a), walked(b));
  return {Storage::kRowSparse, rows, rows, values, job.shape};
}

}  // namespace oarlock::cpu::elementwise
