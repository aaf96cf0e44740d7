// Reading the indices of a sparse array, and cutting its entries into even pieces of work.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "core/numbers.h"
#include "oarlock/any_array.h"

namespace oarlock::sparse {

/// Indices that lie side by side, as int32 or int64.
class Indices {
 public:
  Indices() = default;
  explicit Indices(const TensorView& view)
      : data_(view.bytes()), is_wide_(view.dtype() == kInt64) {}

  int64_t operator[](int64_t place) const {
    return is_wide_ ? as<int64_t>()[place] : as<int32_t>()[place];
  }
  [[nodiscard]] Strip strip() const { return {data_, is_wide_ ? kInt64 : kInt32}; }

  /// Calls `work` with a pointer of the right type, for loops that must be fast.
  template <class Work>
  [[gnu::always_inline]] auto visit(Work work) const {
    return is_wide_ ? work(as<int64_t>()) : work(as<int32_t>());
  }

  /// The first place from `first` whose index is at least `wanted`, or `end`. Near ones are cheap.
  [[nodiscard]] int64_t lower_bound(int64_t first, int64_t end, int64_t wanted) const {
    return visit([&](const auto* indices) -> int64_t {
      int64_t reach = 1;
      for (; reach <= end - first && indices[first + reach - 1] < wanted; reach *= 2) {
        first += reach;
      }
      const auto* last = indices + std::min(first + reach - 1, end);
      return std::lower_bound(indices + first, last, wanted) - indices;
    });
  }

 private:
  template <class T>
  [[nodiscard]] const T* as() const {
    return static_cast<const T*>(data_);
  }

  const void* data_ = nullptr;
  bool is_wide_ = false;
};

/// The type for the indices of a new array: int32, unless `model` is wider or they would not fit.
inline DType index_type(DType model, const Dims& shape, int64_t entries) {
  for (const int64_t size : shape) {
    entries = std::max(entries, size);
  }
  return model.bits == 64 || entries > std::numeric_limits<int32_t>::max() ? kInt64 : kInt32;
}

/// The wider of the types of its offsets and its indices.
inline DType index_type(const AnyArray& array) {
  return array.offsets().dtype().bits == 64 || array.indices().dtype().bits == 64 ? kInt64 : kInt32;
}

inline DType index_type(const AnyArray& a, const AnyArray& b) {
  return index_type(a) == kInt64 ? kInt64 : index_type(b);
}

/// The pattern of a CSR array, or of a CSC array's transpose. Its indices must be plain.
struct Compressed {
  explicit Compressed(const AnyArray& array)
      : offsets(array.offsets()),
        indices(array.indices()),
        rows(array.offsets().shape()[0] - 1),
        columns(array.shape()[array.storage() == Storage::kCsc ? 0 : array.shape().size() - 1]),
        entries(array.indices().shape()[0]) {}

  [[nodiscard]] int64_t length(int64_t row) const { return offsets[row + 1] - offsets[row]; }
  /// The work up to a row's start, where each row and each entry counts 1.
  [[nodiscard]] int64_t weight(int64_t row) const { return offsets[row] + row; }

  Indices offsets;
  Indices indices;
  int64_t rows;
  int64_t columns;
  int64_t entries;
};

/// The last row from `low` to `high` whose `weight` is at most `limit`. It must hold for `low`.
template <class Weight>
int64_t last_row_within(int64_t low, int64_t high, int64_t limit, Weight weight) {
  while (low < high) {
    const int64_t middle = high - (high - low) / 2;
    if (weight(middle) <= limit) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

/// A place among the entries: in `row`, or at either end of it.
struct Cut {
  int64_t row = 0;
  int64_t entry = 0;
};

/// The place that has this much work before it, found from an earlier one.
inline Cut cut_at(const Compressed& pattern, int64_t weight, const Cut& earlier = {}) {
  const int64_t farthest = std::min(pattern.rows, weight - earlier.entry);
  const int64_t row = last_row_within(earlier.row, farthest, weight,
                                      [&](int64_t tried) { return pattern.weight(tried); });
  return {row, std::min(weight - row, pattern.entries)};
}

/// How many of the entries from `first` up to `end` start one of these rows, and do not rise.
template <class Index, class Offset>
int64_t falls_at_starts(const Index* indices, const Offset* starts, const Offset* starts_end,
                        int64_t first, int64_t end) {
  while (starts < starts_end && *starts < first)
    ++starts;
  while (starts < starts_end && starts_end[-1] >= end)
    --starts_end;
  int64_t falls = 0;
  for (int64_t before = -1; starts < starts_end; before = *starts++) {
    const int64_t start = *starts;
    falls += static_cast<int64_t>(start != before) &
             static_cast<int64_t>(indices[start] <= indices[start - 1]);
  }
  return falls;
}

/// Whether the entries between two cuts are in range, and rise within each row. It is inlined so
/// that each instruction set can vectorise it.
[[gnu::always_inline]] inline bool is_orderly(const Compressed& pattern, const Cut& from,
                                              const Cut& to) {
  if (from.entry == to.entry) return true;
  const auto check = [&]<class Index>(const Index* indices) __attribute__((always_inline)) {
    // Differences and their signs, as SSE2 compares neither unsigned nor 64-bit integers.
    using Word = std::make_unsigned_t<Index>;
    constexpr int kSign = 8 * sizeof(Index) - 1;
    const auto* words = reinterpret_cast<const Word*>(indices);
    const auto most = static_cast<Word>(
        std::min<int64_t>(pattern.columns - 1, std::numeric_limits<Index>::max()));
    const int64_t first = std::max<int64_t>(from.entry, 1);
    const int64_t end = to.entry;
    Word outside = words[from.entry] | (most - words[from.entry]);
    Word rises = 0;
    for (int64_t entry = first; entry < end; ++entry) {
      outside |= words[entry] | (most - words[entry]);
      rises += (words[entry - 1] - words[entry]) >> kSign;
    }
    // Where a row starts, not rising is no fault.
    const int64_t faults =
        end - first - static_cast<int64_t>(rises) - pattern.offsets.visit([&](const auto* offsets) {
          return falls_at_starts(indices, offsets + from.row, offsets + to.row + 1, first, end);
        });
    return outside >> kSign == 0 && faults == 0;
  };
  return pattern.indices.visit(check);
}

}  // namespace oarlock::sparse
