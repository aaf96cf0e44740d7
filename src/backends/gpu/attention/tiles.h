// A warp's two products, on tiles of 16 rows: by the matrix unit for 16-bit floats, or else lane by
// lane.
//
// Sums lie in tiles of 16 x 16, of which each lane has kItems. Operands are lines in shared memory,
// kStride values apart.
#pragma once

#include "backends/gpu/packs.h"
#include "backends/gpu/threads.h"

namespace oarlock::gpu::attention {

inline constexpr int kTile = 16;

/// An operand in shared memory.
template <class T, int kLines, int kWidth>
struct alignas(16) PaddedTile {
  /// 16 more bytes put eight neighbouring lines on different banks.
  static constexpr int kStride = kWidth + Pack<T>::kCount;

  OARLOCK_DEVICE Pack<T>& at(int line, int pack) {
    return reinterpret_cast<Pack<T>*>(values)[offset(line, 0) + pack];
  }

  /// In packs.
  OARLOCK_DEVICE static constexpr int offset(int line, int value) {
    return line * (kStride / Pack<T>::kCount) + value / Pack<T>::kCount;
  }

  T values[kLines * kStride];
};

template <class Sum, int kTiles, int kItems, class Visit>
OARLOCK_DEVICE void for_each_item(Sum (&tiles)[kTiles][kItems], Visit visit) {
  OARLOCK_UNROLL
  for (int tile = 0; tile < kTiles; ++tile) {
    OARLOCK_UNROLL
    for (int item = 0; item < kItems; ++item) {
      visit(tiles[tile][item], tile, item);
    }
  }
}

/// Whether a loop along kWidth may stop at `place`. It may only halfway, since every branch keeps
/// loads from being issued early. Operands have zeros up to there, or to the end.
template <int kWidth>
OARLOCK_DEVICE bool stops_at(int place, int width) {
  return place == kWidth / 2 && width <= place;
}

/// Rounded to 16 bits, a weight errs by as much as the result's own rounding. So unless kItRounds,
/// it is the sum of as many such numbers as keep a float's precision.
template <class T, bool kItRounds = false>
struct MatrixTiles {
  using Element = T;

  static constexpr bool kRounds = kItRounds;
  static constexpr int kTerms = kRounds ? 1 : std::is_same_v<T, Float16> ? 2 : 3;
  static constexpr int kItems = matrix::kItems;
  static constexpr int kRowsPerLane = matrix::kRowsPerLane;
  static constexpr int kRowMateStep = matrix::kRowMateStep;
  /// So many items in a row are neighbours in a row of the tile.
  static constexpr int kNeighbours = kRowsPerLane == 1 ? kItems : 2;
  /// Whether it matters that `add` loses factors below 2^-25, and overflows from 2^16 on.
  static constexpr bool kHasNarrowRange = std::is_same_v<T, Float16> && !kRounds;
  /// For weights, which are at most 1.
  static constexpr float kWeightScale = kHasNarrowRange ? 0x1p15F : 1;
  static constexpr bool kStoresPacks = kRowMateStep == 1;

  OARLOCK_DEVICE static constexpr int own_row_of(int item) { return matrix::own_row_of(item); }
  OARLOCK_DEVICE static int row_of(int item) { return matrix::row_of(item); }
  OARLOCK_DEVICE static int column_of(int item) { return matrix::column_of(item); }
  OARLOCK_DEVICE static int line_of(int item) { return matrix::column_of(item); }

  /// `masks` has a bit for each row, for each of a tile's lines.
  OARLOCK_DEVICE static bool has_item(const uint16_t* masks, int item) {
    // Two neighbours share a load and a shift.
    const uint32_t both = bits_as<uint32_t>(
        *reinterpret_cast<const Pack<uint16_t, 2>*>(masks + line_of(item / 2 * 2)));
    return (both >> row_of(0) & 1U << (item % 2 * 16 + own_row_of(item) * 8)) != 0;
  }

  /// dots[row][line] += rows[row] · lines[line], over `width` values and zeros after those.
  template <int kWidth, int kStride, int kRowTiles, int kLineTiles>
  OARLOCK_DEVICE static void dot(const T* rows, const T* lines, int width,
                                 float (&dots)[kRowTiles][kLineTiles][kItems]) {
    constexpr int kStrideBytes = kStride * sizeof(T);
    OARLOCK_UNROLL
    for (int first = 0; first < kWidth; first += kTile) {
      if (stops_at<kWidth>(first, width)) break;
      matrix::Operand lefts[kRowTiles];
      OARLOCK_UNROLL
      for (int own = 0; own < kRowTiles; ++own) {
        lefts[own] = matrix::load_left(rows + (own * kTile * kStride + first), kStrideBytes);
      }
      OARLOCK_UNROLL
      for (int tile = 0; tile < kLineTiles; ++tile) {
        const matrix::Operand right =
            matrix::load_right(lines + (tile * kTile * kStride + first), kStrideBytes);
        OARLOCK_UNROLL
        for (int own = 0; own < kRowTiles; ++own) {
          matrix::multiply_add(dots[own][tile], lefts[own], right, T());
        }
      }
    }
  }

  /// sums[row] += the sum over lines of weights[row][line] * lines[line]. `sums_of` gives those of
  /// a tile of rows.
  template <int kWidth, int kStride, int kRowTiles, int kLineTiles, class SumsOf>
  OARLOCK_DEVICE static void add(const float (&weights)[kRowTiles][kLineTiles][kItems],
                                 const T* lines, int width, bool rounds, SumsOf sums_of) {
    if (!kRounds && rounds) return add_terms<1, kWidth, kStride>(weights, lines, width, sums_of);
    add_terms<kTerms, kWidth, kStride>(weights, lines, width, sums_of);
  }

  template <int kCount>
  OARLOCK_DEVICE static void split(const float (&weights)[kItems],
                                   matrix::Operand (&terms)[kCount]) {
    OARLOCK_UNROLL
    for (int item = 0; item < kItems; item += 2) {
      float low = weights[item];
      float high = weights[item + 1];
      OARLOCK_UNROLL
      for (matrix::Operand& term : terms) {
        const auto pair = bits_as<Pack<T, 2>>(term.words[item / 2] = narrow_pair(low, high, T()));
        low -= widen(pair.items[0]);
        high -= widen(pair.items[1]);
      }
    }
  }

  /// The first `width` of a row's sums, of which each of its four lanes has a pair in every pack.
  /// They trade those, so that a lane stores whole packs.
  template <int kPacks>
  OARLOCK_DEVICE static void store_packs(const float (&sums)[kPacks][2], T* row, int width) {
    const int mate = lane_index() % 4;
    OARLOCK_UNROLL
    for (int first = 0; first < kPacks; first += 4) {
      Quad<uint32_t> words;
      OARLOCK_UNROLL
      for (int pack = 0; pack < 4; ++pack) {
        words.items[pack] = narrow_pair(sums[first + pack][0], sums[first + pack][1], T());
      }
      const auto trade = [&](int lanes, uint32_t& low, uint32_t& high) {
        const bool is_high = (mate & lanes) != 0;
        const uint32_t got = shuffle_xor(is_high ? low : high, lanes);
        low = is_high ? got : low;
        high = is_high ? high : got;
      };
      trade(1, words.items[0], words.items[1]);
      trade(1, words.items[2], words.items[3]);
      trade(2, words.items[0], words.items[2]);
      trade(2, words.items[1], words.items[3]);
      const int value = (first + mate) * Pack<T>::kCount;
      if (value < width) *reinterpret_cast<Quad<uint32_t>*>(row + value) = words;
    }
  }

 private:
  template <int kCount, int kWidth, int kStride, int kRowTiles, int kLineTiles, class SumsOf>
  OARLOCK_DEVICE static void add_terms(const float (&weights)[kRowTiles][kLineTiles][kItems],
                                       const T* lines, int width, SumsOf sums_of) {
    OARLOCK_UNROLL
    for (int tile = 0; tile < kLineTiles; ++tile) {
      matrix::Operand terms[kRowTiles][kCount];
      OARLOCK_UNROLL
      for (int own = 0; own < kRowTiles; ++own) {
        split(weights[own][tile], terms[own]);
      }
      OARLOCK_UNROLL
      for (int part = 0; part < kWidth / kTile; ++part) {
        if (stops_at<kWidth>(part * kTile, width)) break;
        const matrix::Operand right = matrix::load_right_transposed(
            lines + (tile * kStride + part) * kTile, kStride * sizeof(T));
        OARLOCK_UNROLL
        for (int term = 0; term < kRowTiles * kCount; ++term) {
          const int own = term % kRowTiles;
          matrix::multiply_add(sums_of(own)[part], terms[own][term / kRowTiles], right, T());
        }
      }
    }
  }
};

/// Four lanes share a row. Of the dots they take every fourth line, which spreads their loads over
/// the banks, and of the sums four neighbours, which is one load.
template <class T>
struct LaneTiles {
  using Element = T;
  using Sum = SumOf<T>;

  static constexpr bool kRounds = false;
  static constexpr bool kStoresPacks = false;
  static constexpr int kNeighbours = 4;
  static constexpr bool kHasNarrowRange = false;
  static constexpr Sum kWeightScale = 1;
  static constexpr int kItems = kTile * kTile / kWarp;
  static constexpr int kRowsPerLane = kItems / 4;
  static constexpr int kRowMateStep = 1;

  OARLOCK_DEVICE static constexpr int own_row_of(int item) { return item / 4; }
  OARLOCK_DEVICE static int row_of(int item) { return lane_index() / 4 + own_row_of(item) * 8; }
  OARLOCK_DEVICE static int column_of(int item) { return lane_index() % 4 * 4 + item % 4; }
  OARLOCK_DEVICE static int line_of(int item) { return lane_index() % 4 + item % 4 * 4; }

  OARLOCK_DEVICE static bool has_item(const uint16_t* masks, int item) {
    return (masks[line_of(item)] >> row_of(item) & 1) != 0;
  }

  template <int kWidth, int kStride, int kLineTiles>
  OARLOCK_DEVICE static void dot(const T* rows, const T* lines, int width,
                                 Sum (&dots)[1][kLineTiles][kItems]) {
    for (int first = 0; first < width; first += 4) {
      Quad<Sum> left[kRowsPerLane];
      OARLOCK_UNROLL
      for (int row = 0; row < kRowsPerLane; ++row) {
        left[row] = quad_at<kStride>(rows, row_of(row * 4), first);
      }
      OARLOCK_UNROLL
      for (int line = 0; line < kLineTiles * 4; ++line) {
        const Quad<Sum> right = quad_at<kStride>(lines, line / 4 * kTile + line_of(line), first);
        OARLOCK_UNROLL
        for (int step = 0; step < kItems; ++step) {
          Sum& dot = dots[0][line / 4][step / 4 * 4 + line % 4];
          dot = multiply_add(left[step / 4].items[step % 4], right.items[step % 4], dot);
        }
      }
    }
  }

  template <int kWidth, int kStride, int kLineTiles, class SumsOf>
  OARLOCK_DEVICE static void add(const Sum (&weights)[1][kLineTiles][kItems], const T* lines,
                                 int width, bool /*rounds*/, SumsOf sums_of) {
    for (int mate = 0; mate < 4; ++mate) {
      OARLOCK_UNROLL
      for (int line = 0; line < kLineTiles * 4; ++line) {
        Pack<Sum, kRowsPerLane> own;
        OARLOCK_UNROLL
        for (int row = 0; row < kRowsPerLane; ++row) {
          own.items[row] = weights[0][line / 4][row * 4 + line % 4];
        }
        own = shuffle(own, (lane_index() & ~3) + mate);
        OARLOCK_UNROLL
        for (int part = 0; part < kWidth / kTile; ++part) {
          if (stops_at<kWidth>(part * kTile, width)) break;
          const Quad<Sum> right =
              quad_at<kStride>(lines, line * 4 + mate, part * kTile + column_of(0));
          OARLOCK_UNROLL
          for (int item = 0; item < kItems; ++item) {
            Sum& sum = sums_of(0)[part][item];
            sum = multiply_add(own.items[item / 4], right.items[item % 4], sum);
          }
        }
      }
    }
  }

 private:
  template <int kStride>
  OARLOCK_DEVICE static Quad<Sum> quad_at(const T* lines, int line, int first) {
    return widened<Sum>(*reinterpret_cast<const Quad<T>*>(lines + (line * kStride + first)));
  }
};

template <class T, bool kRounds = false>
using TilesFor =
    std::conditional_t<kIsHalf<T> && kHasMatrixUnit, MatrixTiles<T, kRounds>, LaneTiles<T>>;

}  // namespace oarlock::gpu::attention
