// Vectors spread over a team of lanes, a slice to each.
#pragma once

#include "backends/gpu/attention/job.h"

namespace oarlock::gpu::attention {

inline constexpr int kSliceItems = 8;
inline constexpr int kMaxTeam = 32;

template <class T>
struct Slice {
  using Piece = Pack<T>;
  static constexpr int kPieces = kSliceItems / Piece::kCount;

  /// Zeros for a row of -1, and past a row's end.
  template <bool kIsPacked = false>
  OARLOCK_DEVICE void load(const Matrices<T>& from, const T* start, int32_t row, int first) {
    const T* values = start + row * from.row_stride;
    const int width = row < 0 ? 0 : from.width;
    OARLOCK_UNROLL
    for (int piece = 0; piece < kPieces; ++piece, first += Piece::kCount) {
      pieces[piece] = {};
      if (kIsPacked || from.is_packed) {
        if (first < width) pieces[piece] = *reinterpret_cast<const Piece*>(values + first);
      } else {
        pieces[piece] =
            gather(values + first * from.column_stride, from.column_stride, width - first);
      }
    }
  }

  OARLOCK_DEVICE SumOf<T> operator[](int item) const {
    return widen(pieces[item / Piece::kCount].items[item % Piece::kCount]);
  }

  [[nodiscard]] OARLOCK_DEVICE SumOf<T> dot(const Slice& other) const {
    SumOf<T> sum = 0;
    OARLOCK_UNROLL
    for (int item = 0; item < kSliceItems; ++item) {
      sum = multiply_add((*this)[item], other[item], sum);
    }
    return sum;
  }

  OARLOCK_DEVICE void add_to(SumOf<T> (&sums)[kSliceItems], SumOf<T> weight) const {
    OARLOCK_UNROLL
    for (int item = 0; item < kSliceItems; ++item) {
      sums[item] = multiply_add(weight, (*this)[item], sums[item]);
    }
  }

  Piece pieces[kPieces];
};

/// The lanes that a head of this width needs for a column.
OARLOCK_ANYWHERE int team_for(int width) {
  int team = 1;
  while (team < kMaxTeam && team * kSliceItems < width) {
    team *= 2;
  }
  return team;
}

/// This lane's share of the product of two whole vectors.
template <class T>
OARLOCK_DEVICE SumOf<T> share_of_dot(Matrices<T> left, const T* left_start, int32_t left_row,
                                     Matrices<T> right, const T* right_start, int32_t right_row,
                                     int team) {
  SumOf<T> sum = 0;
  for (int first = lane_index() % team * kSliceItems; first < left.width;
       first += team * kSliceItems) {
    Slice<T> own;
    Slice<T> other;
    own.load(left, left_start, left_row, first);
    other.load(right, right_start, right_row, first);
    sum += own.dot(other);
  }
  return sum;
}

}  // namespace oarlock::gpu::attention
