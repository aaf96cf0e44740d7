// Products with a sparse row or column. Writing its repeats out could cost rows x columns.
#include <utility>
#include <vector>

#include "backends/cpu/elementwise/stretches.h"
#include "backends/cpu/elementwise/traversals.h"
#include "base/memory.h"
#include "core/sparse/formats.h"

namespace oarlock::cpu::elementwise {
namespace {

/// Each stored row of the result is the whole of `row`, times an entry of `column`.
AnyArray outer_product(const Job& job, const AnyArray& column, const AnyArray& row,
                       bool column_is_first) {
  Job packed = job;
  packed.shape[0] = column.nnz();
  packed.may_borrow = true;
  const Elements& given = column.values();
  const AnyArray factors = given.with_layout({column.nnz(), 1}, {given.strides()[0], 0});
  const AnyArray rows = sparse::broadcast(row, packed.shape);
  const AnyArray product =
      column_is_first ? keep_pattern(packed, factors, rows) : keep_pattern(packed, rows, factors);
  const DType index = sparse::index_type(sparse::index_type(column, row), job.shape, rows.nnz());
  const Tensor offsets = converted(column.offsets(), index);
  const Tensor length = converted(AnyArray(row.nnz()).values(), index);
  job.kernels->combine(Operation::kMultiply, index)(offsets.bytes(), {offsets.bytes()},
                                                    {length.bytes(), true}, offsets.size());
  return {Storage::kCsr, offsets, converted(rows.indices(), index), product.values(), job.shape};
}

/// Finds the entry of a row or a column that stands for a cell, or -1.
class Lookup {
 public:
  Lookup(const AnyArray& repeated, const sparse::Compressed& whole)
      : pattern_(repeated), by_row_(pattern_.columns == 1) {
    if (by_row_ || pattern_.columns > whole.entries) return;
    table_.assign(pattern_.columns, -1);
    for (int64_t entry = 0; entry < pattern_.entries; ++entry) {
      table_[pattern_.indices[entry]] = entry;
    }
  }

  int64_t operator()(int64_t row, int64_t column) const {
    if (!table_.empty()) return table_[column];
    if (by_row_) {
      if (pattern_.rows == 1) row = 0;
      return pattern_.length(row) > 0 ? pattern_.offsets[row] : -1;
    }
    const int64_t entry = pattern_.indices.lower_bound(0, pattern_.entries, column);
    return entry < pattern_.entries && pattern_.indices[entry] == column ? entry : -1;
  }

 private:
  sparse::Compressed pattern_;
  bool by_row_;
  std::vector<int64_t> table_;
};

/// The entries of a stretch that the repeated operand has too.
struct Shared {
  void find(const sparse::Compressed& pattern, const Stretch& stretch, const Lookup& lookup) {
    stretch.find_row_ends(pattern, ends.data());
    int found = 0;
    for (int row = 0, entry = 0, rows = stretch.rows(pattern); row < rows; ++row) {
      for (const int end = ends[row]; entry < end; ++entry) {
        const int64_t place =
            lookup(stretch.from.row + row, pattern.indices[stretch.from.entry + entry]);
        in_whole[found] = entry;
        in_repeated[found] = place;
        found += static_cast<int>(place >= 0);
      }
      ends[row] = found;
    }
    count = found;
  }

  Buffer<int32_t> in_whole{kStretch};
  Buffer<int64_t> in_repeated{kStretch};
  Buffer<int32_t> ends{kStretch + 1};
  int count = 0;
};

AnyArray filtered_product(const Job& job, const AnyArray& whole, const AnyArray& repeated,
                          bool whole_is_first) {
  const sparse::Compressed pattern(whole);
  const Lookup lookup(repeated, pattern);
  std::vector<int64_t> starts(stretch_count(pattern));
  share_stretches(pattern, [&](StretchQueue& queue) {
    for (Shared shared; queue.take();) {
      shared.find(pattern, queue.stretch(), lookup);
      starts[queue.number()] = shared.count;
    }
  });
  int64_t entries = 0;
  for (int64_t& start : starts) {
    entries += std::exchange(start, entries);
  }

  AnyArray result =
      sparse::new_csr(job.shape, entries, sparse::index_type(whole, repeated), job.dtype);
  share_stretches(pattern, [&](StretchQueue& queue) {
    const Buffer<std::byte> factors(kStretch, job.dtype.bytes());
    for (Shared shared; queue.take();) {
      const Stretch& stretch = queue.stretch();
      const int64_t first = starts[queue.number()];
      shared.find(pattern, stretch, lookup);
      stretch.set_row_ends(result, shared.ends.data(), first);
      const auto pick = [&](const Strip& from, const Elements& to) {
        void* picked = Strip(to).from(first).writable();
        convert_at(from.from(stretch.from.entry), shared.in_whole.data(), shared.count, to.dtype(),
                   picked);
        return picked;
      };
      pick(pattern.indices.strip(), result.indices());
      void* values = pick(Strip(whole.values()), result.values());
      convert_at(Strip(repeated.values()), shared.in_repeated.data(), shared.count, job.dtype,
                 factors.data());
      job.kernels->combine(job.operation, job.dtype)(
          values, {whole_is_first ? values : factors.data()},
          {whole_is_first ? factors.data() : values}, shared.count);
    }
  });
  return result;
}

}  // namespace

AnyArray intersect_repeated(const Job& job, const AnyArray& a, const AnyArray& b) {
  if (a.shape() == job.shape) return filtered_product(job, a, b, /*whole_is_first=*/true);
  if (b.shape() == job.shape) return filtered_product(job, b, a, /*whole_is_first=*/false);
  const bool a_is_column = a.shape()[0] == job.shape[0];
  return outer_product(job, a_is_column ? a : b, a_is_column ? b : a, a_is_column);
}

}  // namespace oarlock::cpu::elementwise
