// A warp's two products, on 16 rows: by the matrix unit for 16-bit floats, or else lane by lane.
//
// Sums lie in tiles of 16 x 16, of which each lane has kItems. Operands are lines in shared memory,
// kStride values apart.
#pragma once

#include "backends/gpu/packs.h"
#include "backends/gpu/threads.h"

namespace oarlock::gpu::attention {

inline constexpr int kTile = 16;

/// Whether a loop along kWidth may stop at `place`. It may only halfway, since every branch keeps
/// loads from being issued early. Operands have zeros up to there, or to the end.
template <int kWidth>
OARLOCK_DEVICE bool stops_at(int place, int width) {
  return place == kWidth / 2 && width <= place;
}

template <class T, int kStride>
struct MatrixTiles {
  static constexpr int kItems = matrix::kItems;
  static constexpr int kRowsPerLane = matrix::kRowsPerLane;
  static constexpr int kRowMateStep = matrix::kRowMateStep;
  /// So many items in a row are neighbours in a row of the tile.
  static constexpr int kNeighbours = 2;
  /// Whether `add` loses factors below 2^-25, and overflows from 2^16 on.
  static constexpr bool kHasNarrowRange = std::is_same_v<T, Float16>;
  /// For weights, which are at most 1.
  static constexpr float kWeightScale = kHasNarrowRange ? 0x1p15F : 1;
  static constexpr int kStrideBytes = kStride * sizeof(T);

  OARLOCK_DEVICE static constexpr int own_row_of(int item) { return matrix::own_row_of(item); }
  OARLOCK_DEVICE static int row_of(int item) { return matrix::row_of(item); }
  OARLOCK_DEVICE static int column_of(int item) { return matrix::column_of(item); }
  OARLOCK_DEVICE static int line_of(int item) { return matrix::column_of(item); }

  /// dots[row][line] += rows[row] · lines[line], over `width` values and zeros after those.
  template <int kWidth, int kLineTiles>
  OARLOCK_DEVICE static void dot(const T* rows, const T* lines, int width,
                                 float (&dots)[kLineTiles][kItems]) {
    OARLOCK_UNROLL
    for (int first = 0; first < kWidth; first += kTile) {
      if (stops_at<kWidth>(first, width)) break;
      const matrix::Operand left = matrix::load_left(rows + first, kStrideBytes);
      OARLOCK_UNROLL
      for (int tile = 0; tile < kLineTiles; ++tile) {
        const T* own = lines + (tile * kTile * kStride + first);
        matrix::multiply_add(dots[tile], left, matrix::load_right(own, kStrideBytes), T());
      }
    }
  }

  /// sums[row] += the sum over lines of weights[row][line] * lines[line].
  template <int kLineTiles, int kWidthTiles>
  OARLOCK_DEVICE static void add(const float (&weights)[kLineTiles][kItems], const T* lines,
                                 int width, float (&sums)[kWidthTiles][kItems]) {
    OARLOCK_UNROLL
    for (int tile = 0; tile < kLineTiles; ++tile) {
      matrix::Operand terms[kTerms];
      split(weights[tile], terms);
      OARLOCK_UNROLL
      for (int part = 0; part < kWidthTiles; ++part) {
        if (stops_at<kWidthTiles * kTile>(part * kTile, width)) break;
        const matrix::Operand right =
            matrix::load_right_transposed(lines + (tile * kStride + part) * kTile, kStrideBytes);
        OARLOCK_UNROLL
        for (const matrix::Operand& term : terms) {
          matrix::multiply_add(sums[part], term, right, T());
        }
      }
    }
  }

 private:
  // Rounded to 16 bits, a weight would err by as much as the result's own rounding. As a sum of
  // two such numbers, it keeps the CPU's accuracy.
  static constexpr int kTerms = 2;

  OARLOCK_DEVICE static void split(const float (&weights)[kItems],
                                   matrix::Operand (&terms)[kTerms]) {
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
};

/// Four lanes share a row. Of the dots they take every fourth line, which spreads their loads over
/// the banks, and of the sums four neighbours, which is one load.
template <class T, int kStride>
struct LaneTiles {
  using Sum = SumOf<T>;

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

  template <int kWidth, int kLineTiles>
  OARLOCK_DEVICE static void dot(const T* rows, const T* lines, int width,
                                 Sum (&dots)[kLineTiles][kItems]) {
    for (int first = 0; first < width; first += 4) {
      Quad<Sum> left[kRowsPerLane];
      OARLOCK_UNROLL
      for (int row = 0; row < kRowsPerLane; ++row) {
        left[row] = quad_at(rows, row_of(row * 4), first);
      }
      OARLOCK_UNROLL
      for (int line = 0; line < kLineTiles * 4; ++line) {
        const Quad<Sum> right = quad_at(lines, line / 4 * kTile + line_of(line), first);
        OARLOCK_UNROLL
        for (int step = 0; step < kItems; ++step) {
          Sum& dot = dots[line / 4][step / 4 * 4 + line % 4];
          dot = multiply_add(left[step / 4].items[step % 4], right.items[step % 4], dot);
        }
      }
    }
  }

  template <int kLineTiles, int kWidthTiles>
  OARLOCK_DEVICE static void add(const Sum (&weights)[kLineTiles][kItems], const T* lines,
                                 int width, Sum (&sums)[kWidthTiles][kItems]) {
    for (int mate = 0; mate < 4; ++mate) {
      OARLOCK_UNROLL
      for (int line = 0; line < kLineTiles * 4; ++line) {
        Pack<Sum, kRowsPerLane> own;
        OARLOCK_UNROLL
        for (int row = 0; row < kRowsPerLane; ++row) {
          own.items[row] = weights[line / 4][row * 4 + line % 4];
        }
        own = shuffle(own, (lane_index() & ~3) + mate);
        OARLOCK_UNROLL
        for (int part = 0; part < kWidthTiles; ++part) {
          if (stops_at<kWidthTiles * kTile>(part * kTile, width)) break;
          const Quad<Sum> right = quad_at(lines, line * 4 + mate, part * kTile + column_of(0));
          OARLOCK_UNROLL
          for (int item = 0; item < kItems; ++item) {
            Sum& sum = sums[part][item];
            sum = multiply_add(own.items[item / 4], right.items[item % 4], sum);
          }
        }
      }
    }
  }

 private:
  OARLOCK_DEVICE static Quad<Sum> quad_at(const T* lines, int line, int first) {
    return widened<Sum>(*reinterpret_cast<const Quad<T>*>(lines + (line * kStride + first)));
  }
};

template <class T, int kStride>
using TilesFor = std::conditional_t<kIsHalf<T> && kHasMatrixUnit, MatrixTiles<T, kStride>,
                                    LaneTiles<T, kStride>>;

}  // namespace oarlock::gpu::attention
