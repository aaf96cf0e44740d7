// Results that have a CSR operand's pattern.
#include <array>

#include "backends/cpu/elementwise/stretches.h"
#include "backends/cpu/elementwise/traversals.h"
#include "base/memory.h"
#include "core/layout.h"
#include "core/sparse/formats.h"

namespace oarlock::cpu::elementwise {
namespace {

/// Reads both operands at the entries of one stretch after another.
class EntryReader {
 public:
  EntryReader(const Job& job, const AnyArray& a, const AnyArray& b)
      : job_(job),
        kept_is_first_(a.is_sparse()),
        pattern_(kept_is_first_ ? a : b),
        kept_((kept_is_first_ ? a : b).values()),
        other_((kept_is_first_ ? b : a).values()),
        is_aligned_(a.is_sparse() && b.is_sparse()),
        kept_scratch_(kStretch + kSlack, job.dtype.bytes()),
        other_scratch_(kStretch + kSlack, job.dtype.bytes()) {
    if (is_aligned_) return;
    const Elements& dense = (kept_is_first_ ? b : a).values();
    const Dims strides = broadcast_strides(dense.shape(), dense.strides(), 2);
    row_stride_ = strides[0];
    column_stride_ = strides[1];
    other_.step = 1;
  }

  std::array<Numbers, 2> read(const Stretch& stretch, bool needs_places = false) {
    const Numbers kept{plain_or_converted(kept_.from(stretch.from.entry), stretch.count(),
                                          job_.dtype, kept_scratch_.data())};
    const Numbers other = needs_places ? read_at_places(stretch) : read_other(stretch);
    if (kept_is_first_) return {kept, other};
    return {other, kept};
  }

  [[nodiscard]] void* scratch() const { return other_scratch_.data(); }
  /// Where the dense operand's elements lie.
  [[nodiscard]] const int64_t* places() const { return places_.data(); }

 private:
  Numbers read_other(const Stretch& stretch) {
    const int count = stretch.count();
    if (is_aligned_) {
      return {plain_or_converted(other_.from(stretch.from.entry), count, job_.dtype, scratch())};
    }
    if (row_stride_ != 0 && column_stride_ != 0) return read_at_places(stretch);
    if (column_stride_ != 0) {
      pattern_.indices.visit([&](const auto* columns) {
        convert_at({other_.data, other_.dtype, column_stride_}, columns + stretch.from.entry, count,
                   job_.dtype, scratch());
      });
      return {scratch()};
    }
    if (row_stride_ == 0) return {plain_or_converted(other_, 1, job_.dtype, scratch()), true};
    const int rows = stretch.rows(pattern_);
    const Strip column = Strip(other_.data, other_.dtype, row_stride_).from(stretch.from.row);
    stretch.find_row_ends(pattern_, ends_.data());
    job_.kernels->spread(plain_or_converted(column, rows, job_.dtype, by_row_.data()), job_.dtype,
                         ends_.data(), rows, scratch());
    return {scratch()};
  }

  Numbers read_at_places(const Stretch& stretch) {
    const int rows = stretch.rows(pattern_);
    const int count = stretch.count();
    for (int row = 0; row < rows; ++row) {
      by_row_[row] = (stretch.from.row + row) * row_stride_;
    }
    int64_t* places = places_.data();
    stretch.find_row_ends(pattern_, ends_.data());
    job_.kernels->spread(by_row_.data(), kInt64, ends_.data(), rows, places);
    pattern_.indices.visit([&, stride = column_stride_](const auto* all) {
      const auto* columns = all + stretch.from.entry;
      for (int entry = 0; entry < count; ++entry) {
        places[entry] += columns[entry] * stride;
      }
    });
    convert_at(other_, places, count, job_.dtype, scratch());
    return {scratch()};
  }

  const Job& job_;
  bool kept_is_first_;
  sparse::Compressed pattern_;
  Strip kept_;
  Strip other_;
  bool is_aligned_;
  int64_t row_stride_ = 0;
  int64_t column_stride_ = 0;
  Buffer<std::byte> kept_scratch_;
  Buffer<std::byte> other_scratch_;
  Buffer<int32_t> ends_{kStretch + 1};
  Buffer<int64_t> by_row_{kStretch + 1, kLargestItem / sizeof(int64_t)};
  Buffer<int64_t> places_{kStretch + kSlack};
};

AnyArray result_with_pattern(const Job& job, const AnyArray& kept, DType index_model) {
  if (job.out) {
    if (!sparse::same_pattern(*job.out, kept)) refuse_pattern_of_out(job.who);
    return *job.out;
  }
  const Tensor values(job.dtype, {kept.nnz()});
  if (job.may_borrow) return sparse::with_values(kept, values);
  const DType index = sparse::index_type(index_model, job.shape, kept.nnz());
  return {Storage::kCsr, converted(kept.offsets(), index), Tensor(index, {kept.nnz()}), values,
          job.shape};
}

}  // namespace

AnyArray keep_pattern(const Job& job, const AnyArray& a, const AnyArray& b) {
  const AnyArray& kept = a.is_sparse() ? a : b;
  const sparse::Compressed pattern(kept);
  AnyArray result = result_with_pattern(job, kept, sparse::index_type(a, b));
  const Strip values(result.values());
  const Strip columns(result.indices());
  const Combine combine = job.kernels->combine(job.operation, job.dtype);
  share_stretches(pattern, [&](StretchQueue& queue) {
    EntryReader reader(job, a, b);
    while (queue.take()) {
      const Stretch& stretch = queue.stretch();
      const int64_t first = stretch.from.entry;
      if (stretch.count() == 0) continue;
      job.check(pattern, stretch.from, stretch.to);
      if (!job.out && !job.may_borrow) {
        convert(pattern.indices.strip().from(first), stretch.count(), columns.dtype,
                columns.from(first).writable());
      }
      const auto [x, y] = reader.read(stretch);
      combine_into(values.from(first), combine, x, y, stretch.count(), reader.scratch());
    }
  });
  return result;
}

void update_at_entries(const Job& job, const AnyArray& a, const AnyArray& b) {
  const sparse::Compressed pattern(a.is_sparse() ? a : b);
  void* dense = Strip((a.is_sparse() ? b : a).values()).writable();
  const Combine combine = job.kernels->combine(job.operation, job.dtype);
  share_stretches(pattern, [&](StretchQueue& queue) {
    EntryReader reader(job, a, b);
    while (queue.take()) {
      const int count = queue.stretch().count();
      const auto [x, y] = reader.read(queue.stretch(), /*needs_places=*/true);
      combine(reader.scratch(), x, y, count);
      scatter_at(reader.scratch(), reader.places(), count, job.dtype, dense);
    }
  });
}

}  // namespace oarlock::cpu::elementwise
