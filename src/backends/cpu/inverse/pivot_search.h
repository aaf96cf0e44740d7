// Finding a pivot, with vectors that run down a column.
#pragma once

#include <bit>
#include <limits>

#include "backends/cpu/inverse/numbers.h"

OARLOCK_BEGIN_TARGET

/// The largest entry of a column, among the rows that have not been pivots. A step has to wait for
/// this, so a row's number replaces the last bits of its size, and one maximum finds both.
template <class N>
class PivotSearch {
 public:
  using V = typename N::V;
  using Word = Lane<WordsOf<V>>;

  explicit OARLOCK_INLINE PivotSearch(int height)
      : most_(splat(typename N::Real{-1})),
        row_bits_(std::bit_ceil(static_cast<Word>(height)) - 1) {}

  /// A stamp caps the size, and a NaN comes out as the stamp or as itself.
  OARLOCK_INLINE void add(const N& entries, V stamps, WordsOf<V> rows) {
    most_ = max(most_, V((WordsOf<V>(min(entries.size(), stamps)) & ~row_bits_) | rows));
  }

  /// The row, or -1 if all that are left are tiny. The search starts again.
  OARLOCK_INLINE int take() {
    const V most = max_across(most_);
    most_ = splat(typename N::Real{-1});
    const auto row = static_cast<int>(WordsOf<V>(most)[0] & row_bits_);
    return __builtin_expect(most[0] >= std::numeric_limits<typename N::Real>::min(), 1) ? row : -1;
  }

 private:
  V most_;
  Word row_bits_;
};

OARLOCK_END_TARGET
