// Lists of indices, and the patterns that are made of them.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/gpu/call.h"

namespace oarlock::gpu::elementwise {

/// In a list of places, one that an array does not store.
inline constexpr int64_t kAbsent = INT64_MIN;

/// The first number from `low` up to `high` that fails the test, or else `high`.
template <class Size, class Test>
OARLOCK_DEVICE Size first_to_fail(Size low, Size high, const Test& test) {
  while (low < high) {
    const Size middle = low + ((high - low) >> 1);
    if (test(middle)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

/// Of int32 or int64, side by side. Without data, they are 0, 1, 2 and so on.
struct Indices {
  OARLOCK_DEVICE int64_t operator[](int64_t place) const {
    if (data == nullptr) return place;
    return is_wide ? as<int64_t>()[place] : as<int32_t>()[place];
  }

  OARLOCK_DEVICE void set(int64_t place, int64_t index) const {
    if (is_wide) {
      as<int64_t>()[place] = index;
    } else {
      as<int32_t>()[place] = static_cast<int32_t>(index);
    }
  }

  /// Where an index belongs among those from `first` up to `end`, which are sorted.
  [[nodiscard]] OARLOCK_DEVICE int64_t lower_bound(int64_t first, int64_t end,
                                                   int64_t index) const {
    return first_to_fail(first, end, [&](int64_t place) { return (*this)[place] < index; });
  }

  template <class Index>
  [[nodiscard]] OARLOCK_ANYWHERE Index* as() const {
    return static_cast<Index*>(data);
  }

  [[nodiscard]] DType dtype() const { return is_wide ? kInt64 : kInt32; }

  void* data = nullptr;
  bool is_wide = false;
};

/// The rows of a CSR array, the columns of a CSC array, or one line that lists a row-sparse array's
/// rows. Offsets and indices have one type, which all three sizes fit.
struct Lines {
  [[nodiscard]] OARLOCK_DEVICE int64_t line_of(int64_t entry) const {
    return offsets.lower_bound(1, count, entry + 1) - 1;
  }

  /// Where they keep this index of this line, if they are in order.
  [[nodiscard]] OARLOCK_DEVICE int64_t find(int64_t line, int64_t index) const {
    const int64_t end = offsets[line + 1];
    const int64_t entry = indices.lower_bound(offsets[line], end, index);
    return entry < end && indices[entry] == index ? entry : kAbsent;
  }

  [[nodiscard]] bool is_wide() const { return indices.is_wide; }
  [[nodiscard]] bool needs_wide() const { return std::max({count, length, entries}) > INT32_MAX; }
  /// Enough for an item to write one offset and one index.
  [[nodiscard]] int64_t items() const { return std::max(count + 1, entries); }

  int64_t count = 0;
  /// Indices are below this.
  int64_t length = 0;
  int64_t entries = 0;
  Indices offsets{};
  Indices indices{};
};

inline bool is_same_memory(const Lines& one, const Lines& other) {
  return (one.count == 1 || one.offsets.data == other.offsets.data) &&
         one.indices.data == other.indices.data && one.is_wide() == other.is_wide() &&
         one.count == other.count && one.length == other.length && one.entries == other.entries;
}

template <class Visit>
void visit_index_type(bool is_wide, const Visit& visit) {
  is_wide ? visit(int64_t{}) : visit(int32_t{});
}

inline Indices new_indices(const Call& call, int64_t count, bool is_wide) {
  return {call.room(is_wide ? kInt64 : kInt32, count), is_wide};
}

/// Room for lines of these sizes.
inline Lines new_lines(const Call& call, Lines sizes, bool is_wide) {
  is_wide = is_wide || sizes.needs_wide();
  sizes.offsets = new_indices(call, std::min(sizes.count, INT64_MAX - 1) + 1, is_wide);
  sizes.indices = new_indices(call, sizes.entries, is_wide);
  return sizes;
}

inline Lines one_line(const Call& call, int64_t length, int64_t entries, Indices indices) {
  Lines line{1, length, entries, indices, indices};
  visit_index_type(indices.is_wide, [&]<class Index>(Index) {
    line.offsets.data = call.on_device(Pack<Index>{{0, static_cast<Index>(entries)}});
  });
  return line;
}

inline Indices picked(const Call& call, Indices from, Indices places, int64_t count) {
  const Indices to = new_indices(call, count, from.is_wide);
  call.for_each(count, [=] __device__(int64_t item) { to.set(item, from[places[item]]); });
  return to;
}

inline void copy_lines(const Call& call, const Lines& from, const Lines& to) {
  call.for_each(to.items(), [=] __device__(int64_t item) {
    if (item <= to.count) to.offsets.set(item, from.offsets[item]);
    if (item < to.entries) to.indices.set(item, from.indices[item]);
  });
}

inline Lines widened_if(const Call& call, bool is_wide, const Lines& lines) {
  if (!is_wide || lines.is_wide()) return lines;
  const Lines wide = new_lines(call, lines, true);
  copy_lines(call, lines, wide);
  return wide;
}

}  // namespace oarlock::gpu::elementwise
