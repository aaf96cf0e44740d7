// The row swaps of one block of LU's steps, made in registers. Swaps in memory take eight scalar
// stores for each column, and the vectors' loads then wait for those.
#pragma once

#include "backends/cpu/factors/micro_kernels.h"
#include "backends/cpu/simd.h"

OARLOCK_BEGIN_TARGET

/// Whether one instruction picks any lanes of two vectors.
inline constexpr bool kPicksLanes = kVectorBytes == 64;
inline constexpr int kMostSwappedVectors = 9;

/// A row below the block only ever gets what one of the block's own rows had, and those all lie in
/// one vector.
template <class Real, int kVectors>
class BlockSwaps {
 public:
  using V = Vec<Real>;

  /// `top` is the first row of the block's vector.
  OARLOCK_INLINE BlockSwaps(const int32_t* pivots, int block, int top) {
    int displaced[kColumnsPerStep];
    OARLOCK_UNROLL
    for (int step = 0; step < kColumnsPerStep; ++step) {
      displaced[step] = origin(pivots, block, step, block + step);
      sources[step] = origin(pivots, block, step, pivots[block + step]);
    }
    OARLOCK_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      Words picks = lane_numbers<V>();
      const Words rows = picks + static_cast<Word>(top + vector * kLanes<Real>);
      OARLOCK_UNROLL
      for (int step = 0; step < kColumnsPerStep; ++step) {
        const Words from = Words{} + static_cast<Word>(kLanes<Real> + displaced[step] - top);
        picks = rows == static_cast<Word>(pivots[block + step]) ? from : picks;
      }
      picks_[vector] = picks;
    }
  }

  /// The vector that many below the block's, with what the swaps bring from the block's vector.
  [[nodiscard]] OARLOCK_INLINE V swapped(int vector, V own, [[maybe_unused]] V top) const {
    [[maybe_unused]] const Words picks = picks_[vector];
#if defined(OARLOCK_TARGET_AVX512)
    if constexpr (sizeof(Real) == 4) return _mm512_permutex2var_ps(own, __m512i(picks), top);
    if constexpr (sizeof(Real) == 8) return _mm512_permutex2var_pd(own, __m512i(picks), top);
#endif
    static_assert(kPicksLanes || sizeof(Real) == 0);
    return own;
  }

  /// The rows that become the block's.
  int sources[kColumnsPerStep];

 private:
  using Words = WordsOf<V>;
  using Word = Lane<Words>;

  /// Where the entry that is in `row` after that many steps began.
  static OARLOCK_INLINE int origin(const int32_t* pivots, int block, int steps, int row) {
    OARLOCK_UNROLL
    for (int step = steps - 1; step >= 0; --step) {
      row = row == pivots[block + step] ? block + step : row;
    }
    return row;
  }

  Words picks_[kVectors];
};

OARLOCK_END_TARGET
