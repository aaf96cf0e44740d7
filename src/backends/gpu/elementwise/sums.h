// Sums of segments of rows, in a fixed order, and without a long wait for a long segment.
//
// Every 16 rows are summed, then every 16 of those sums, and so on, whatever the segments are.
// A segment takes the largest such sums that lie inside it, and single rows at its two ends.
#pragma once

#include <cstdint>

#include "backends/gpu/elementwise/dense.h"

namespace oarlock::gpu::elementwise {

inline constexpr int kFanIn = 16;

/// Segment k is from `bounds[k * step] * scale` up to `bounds[k * step + 1] * scale`.
struct Segments {
  int64_t count;
  /// None has more rows.
  int64_t longest;
  Indices bounds;
  int64_t step = 1;
  int64_t scale = 1;
};

inline Segments equal_segments(int64_t count, int64_t length) {
  return {count, length, {}, 1, length};
}

/// Those of a row-major matrix, in some order.
template <class T>
struct Rows {
  template <class Sum>
  OARLOCK_DEVICE void add_to(Sum& sum, int64_t first, int64_t end, int64_t column) const {
    constexpr int kAtOnce = 4;
    OARLOCK_ROLLED
    for (; first < end; first += kAtOnce) {
      T terms[kAtOnce];
      OARLOCK_UNROLL
      for (int item = 0; item < kAtOnce; ++item) {
        terms[item] = data[order[smaller(first + item, end - 1)] * width + column];
      }
      OARLOCK_UNROLL
      for (int item = 0; item < kAtOnce; ++item) {
        if (first + item < end) sum += terms[item];
      }
    }
  }

  const T* data;
  int64_t count;
  int64_t width;
  Indices order{};
};

template <class T, class Sum>
struct SumSegments {
  OARLOCK_DEVICE void operator()(int64_t item) const {
    const int64_t segment = item / rows.width;
    const int64_t column = item - segment * rows.width;
    int64_t first = segments.bounds[segment * segments.step] * segments.scale;
    int64_t end = segments.bounds[segment * segments.step + 1] * segments.scale;
    // Only a negative zero leaves every first term as it is.
    auto sum = static_cast<Sum>(first < end ? -0.0 : 0.0);
    Rows<Sum> level{tree, rows.count / kFanIn, rows.width};
    bool goes_on = add_ends(rows, levels > 0, first, end, column, sum);
    OARLOCK_ROLLED
    for (int height = 1; goes_on; ++height) {
      goes_on = add_ends(level, height < levels, first, end, column, sum);
      level.data += level.count * level.width;
      level.count /= kFanIn;
    }
    out[item] = sum;
  }

  /// Adds what the level above does not cover. If it covers any, its bounds are left.
  template <class Term>
  static OARLOCK_DEVICE bool add_ends(const Rows<Term>& level, bool has_above, int64_t& first,
                                      int64_t& end, int64_t column, Sum& sum) {
    const int64_t first_above = ceil_div(first, kFanIn);
    const int64_t end_above = end / kFanIn;
    const bool covers = has_above && first_above < end_above;
    level.add_to(sum, first, covers ? first_above * kFanIn : end, column);
    level.add_to(sum, covers ? end_above * kFanIn : end, end, column);
    first = first_above;
    end = end_above;
    return covers;
  }

  Rows<T> rows;
  Segments segments;
  Sum* out;
  /// The levels, one after another.
  const Sum* tree = nullptr;
  int levels = 0;
};

template <class T, class Sum>
Rows<Sum> sum_level(const Call& call, const Rows<T>& rows, Sum* out) {
  const int64_t count = rows.count / kFanIn;
  call.for_each(count * rows.width, SumSegments<T, Sum>{rows, equal_segments(count, kFanIn), out});
  return {out, count, rows.width};
}

template <class T, class Sum>
void sum_rows(const Call& call, const Rows<T>& rows, const Segments& segments, Sum* out) {
  SumSegments<T, Sum> work{rows, segments, out};
  for (int64_t longest = segments.longest; longest / 2 > kFanIn; longest /= kFanIn) {
    ++work.levels;
  }
  if (work.levels > 0) {
    Sum* next = call.room<Sum>(rows.count / (kFanIn - 1) * rows.width);
    work.tree = next;
    Rows<Sum> level = sum_level(call, rows, next);
    for (int height = 1; height < work.levels; ++height) {
      next += level.count * level.width;
      level = sum_level(call, level, next);
    }
  }
  call.for_each(segments.count * rows.width, work);
}

/// Sums `count` rows of `width` terms, taken in `order`, in the type of `out`: theirs, or double.
inline void sum_segments(const Call& call, const Source& terms, int64_t count, int64_t width,
                         Indices order, const Segments& segments, const Source& out) {
  const int parts = terms.dtype.kind == DType::Kind::kComplex ? 2 : 1;
  const auto sum_as = [&]<class T, class Sum>(T, Sum) {
    const Rows<T> rows{static_cast<const T*>(terms.data), count, width * parts, order};
    sum_rows(call, rows, segments, static_cast<Sum*>(out.data));
  };
  const bool is_narrow = terms.dtype.bits / parts == 32;
  if (terms.dtype.is_integer()) {
    return is_narrow ? sum_as(uint32_t{}, uint32_t{}) : sum_as(uint64_t{}, uint64_t{});
  }
  if (!is_narrow) return sum_as(double{}, double{});
  out.dtype == terms.dtype ? sum_as(float{}, float{}) : sum_as(float{}, double{});
}

inline Values new_sums(const Call& call, const Shape& shape) {
  if (call.dtype().is_integer()) return new_values(call, call.dtype(), shape);
  return new_values(call, call.dtype().kind == DType::Kind::kComplex ? kComplex128 : kFloat64,
                    shape);
}

/// Sums floats in double, over the axes on which `shape`, of the same rank, has 1.
inline Values sum_dense(const Call& call, const Values& terms, const Shape& shape) {
  if (terms.shape == shape) return terms;
  Values sums = packed(call, terms, call.dtype());
  Shape now = terms.shape;
  for (size_t axis = 0; axis < now.size(); ++axis) {
    int64_t length = 1;
    for (; axis < now.size() && shape[axis] == 1; ++axis) {
      length *= now[axis];
      now[axis] = 1;
    }
    if (length == 1) continue;
    const Source earlier = sums.source;
    sums = new_sums(call, now);
    const int64_t width = element_count(now, axis);
    const int64_t count = width == 0 ? 0 : element_count(now) / width;
    sum_segments(call, earlier, count * length, width, {}, equal_segments(count, length),
                 sums.source);
  }
  return sums;
}

}  // namespace oarlock::gpu::elementwise
