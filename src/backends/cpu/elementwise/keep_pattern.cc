// Results that have a CSR operand's pattern.
#include <array>

#include "backends/cpu/elementwise/stretches.h"
#include "backends/cpu/elementwise/traversals.h"
#include "base/memory.h"
#include "core/layout.h"
#include "core/sparse/formats.h"

namespace oarlock::cpu::elementwise {
namespace {

// From this many entries a row, a call for each row costs less than listing every place.
constexpr int kLongRow = 32;

// A dense operand of more bytes is taken to be out of cache.
constexpr int64_t kCachedBytes = int64_t{4} << 20;
// Entries any closer are a stream, which the processor follows unasked.
constexpr int64_t kScatteredGapBytes = 24;

template <class Place>
void fetch_at(const Strip& from, const Place* places, int count) {
  const int64_t step = from.step * from.dtype.bytes();
#pragma GCC unroll 4
  for (int entry = 0; entry < count; ++entry) {
    prefetch_line<Cache::kSecond>(from.data + places[entry] * step);
  }
}

/// to[k] = table[places[k]], for a table that is mostly in cache.
template <class T, class Index>
void look_up(const T* table, const Index* places, int count, T* to, Upcoming upcoming) {
  int entry = 0;
  for (; entry + Upcoming::kRound <= count; entry += Upcoming::kRound) {
    upcoming.ask();
#pragma GCC unroll 16
    for (int64_t next = 0; next < Upcoming::kRound; ++next) {
      to[entry + next] = table[places[entry + next]];
    }
  }
  for (; entry < count; ++entry) {
    to[entry] = table[places[entry]];
  }
}

/// Memory is fastest with several streams going at once, so the two take turns. Nothing has gaps.
void combine_and_copy(const Strip& out, Combine combine, Numbers x, Numbers y, int count,
                      const Strip& columns, const Strip& copy) {
  constexpr int kTurn = 128;
  for (int first = 0; first < count; first += kTurn) {
    const auto rest = [&](Numbers all) {
      return all.repeats ? all : Numbers{Strip(all.data, out.dtype).from(first).data};
    };
    const int turn = std::min(kTurn, count - first);
    convert(columns.from(first), turn, copy.dtype, copy.from(first).writable());
    combine(out.from(first).writable(), rest(x), rest(y), turn);
  }
}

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
    const int64_t bytes = dense.size() * dense.dtype().bytes();
    is_scattered_ = bytes > kCachedBytes && bytes / kScatteredGapBytes > pattern_.entries;
  }

  /// Meanwhile it asks for what is `upcoming`. Without that, it lists the places.
  std::array<Numbers, 2> read(const Stretch& stretch, const Upcoming* upcoming = nullptr) {
    const Numbers other =
        upcoming != nullptr ? read_other(stretch, *upcoming) : read_at_places(stretch);
    const Numbers kept{plain_or_converted(kept_.from(stretch.from.entry), stretch.count(),
                                          job_.dtype, kept_scratch_.data())};
    if (kept_is_first_) return {kept, other};
    return {other, kept};
  }

  /// Whether read() goes where the columns say, so that they must be checked first.
  [[nodiscard]] bool follows_columns() const { return column_stride_ != 0; }
  [[nodiscard]] void* scratch() const { return other_scratch_.data(); }
  /// Where the dense operand's elements lie.
  [[nodiscard]] const int64_t* places() const { return places_.data(); }

 private:
  Numbers read_other(const Stretch& stretch, const Upcoming& upcoming) {
    const int count = stretch.count();
    if (is_aligned_) {
      return {plain_or_converted(other_.from(stretch.from.entry), count, job_.dtype, scratch())};
    }
    if (row_stride_ != 0 && column_stride_ != 0) {
      const bool is_long = count >= kLongRow * stretch.rows(pattern_);
      return is_long ? read_row_by_row(stretch) : read_at_places(stretch);
    }
    if (column_stride_ != 0) return read_repeated_row(stretch, upcoming);
    if (row_stride_ == 0) return {plain_or_converted(other_, 1, job_.dtype, scratch()), true};
    const int rows = stretch.rows(pattern_);
    const Strip column = Strip(other_.data, other_.dtype, row_stride_).from(stretch.from.row);
    stretch.find_row_ends(pattern_, ends_.data());
    job_.kernels->spread(plain_or_converted(column, rows, job_.dtype, by_row_.data()), job_.dtype,
                         ends_.data(), rows, scratch());
    return {scratch()};
  }

  Numbers read_repeated_row(const Stretch& stretch, const Upcoming& upcoming) {
    const Strip row(other_.data, other_.dtype, column_stride_);
    pattern_.indices.visit([&](const auto* all) {
      const auto* columns = all + stretch.from.entry;
      if (!row.is_plain(job_.dtype)) {
        return convert_at(row, columns, stretch.count(), job_.dtype, scratch());
      }
      visit_item(job_.dtype, [&]<class T>(T) {
        look_up(reinterpret_cast<const T*>(row.data), columns, stretch.count(),
                static_cast<T*>(scratch()), upcoming);
      });
    });
    return {scratch()};
  }

  Numbers read_row_by_row(const Stretch& stretch) {
    stretch.find_row_ends(pattern_, ends_.data());
    const auto line = [&](int row) {
      return Strip(other_.from((stretch.from.row + row) * row_stride_).data, other_.dtype,
                   column_stride_);
    };
    const int rows = stretch.rows(pattern_);
    pattern_.indices.visit([&](const auto* all) {
      const auto* columns = all + stretch.from.entry;
      for (int row = 0, first = 0; is_scattered_ && row < rows; first = ends_[row++]) {
        fetch_at(line(row), columns + first, ends_[row] - first);
      }
      for (int row = 0, first = 0; row < rows; first = ends_[row++]) {
        convert_at(line(row), columns + first, ends_[row] - first, job_.dtype,
                   &other_scratch_[int64_t{first} * job_.dtype.bytes()]);
      }
    });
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
    if (is_scattered_) fetch_at(other_, places, count);
    convert_at(other_, places, count, job_.dtype, scratch());
    return {scratch()};
  }

  const Job& job_;
  bool kept_is_first_;
  sparse::Compressed pattern_;
  Strip kept_;
  Strip other_;
  bool is_aligned_;
  bool is_scattered_ = false;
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
  const bool copies_columns = !job.out && !job.may_borrow;
  const Combine combine = job.kernels->combine(job.operation, job.dtype);
  share_stretches(pattern, [&](StretchQueue& queue) {
    EntryReader reader(job, a, b);
    while (queue.take()) {
      const Stretch& stretch = queue.stretch();
      const int64_t first = stretch.from.entry;
      if (stretch.count() == 0) continue;
      if (reader.follows_columns()) job.check(pattern, stretch.from, stretch.to);
      Upcoming upcoming(stretch.count());
      upcoming.add(Strip(kept.values()).from(first), stretch.count());
      upcoming.add(values.from(first), stretch.count());
      upcoming.add(pattern.indices.strip().from(stretch.to.entry), stretch.count());
      if (copies_columns) upcoming.add(columns.from(first), stretch.count());
      const auto [x, y] = reader.read(stretch, &upcoming);
      if (copies_columns) {
        combine_and_copy(values.from(first), combine, x, y, stretch.count(),
                         pattern.indices.strip().from(first), columns.from(first));
      } else {
        combine_into(values.from(first), combine, x, y, stretch.count(), reader.scratch());
      }
      if (!reader.follows_columns()) job.check(pattern, stretch.from, stretch.to);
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
      const auto [x, y] = reader.read(queue.stretch());
      combine(reader.scratch(), x, y, count);
      scatter_at(reader.scratch(), reader.places(), count, job.dtype, dense);
    }
  });
}

}  // namespace oarlock::cpu::elementwise
