// A thread's share of a tile's sums, in registers: on the matrix unit, or by plain arithmetic.
//
//   add_step(stage, extent)   adds the products of one step, from shared memory
//   for_each(visit)           calls visit(row, column, sum), with places in the tile
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/gpu/complex.h"
#include "backends/gpu/product/tiles.h"

namespace oarlock::gpu {

template <class Tile>
class MatrixUnitSums {
 public:
  OARLOCK_DEVICE void add_step(const char* stage, Extent extent) {
    if (first_row() >= extent.rows || first_column() >= extent.columns) return;
    const int first_byte = first_row() * kLeftStride;
    const char* left = stage + first_byte;
    OARLOCK_UNROLL
    for (int byte = 0; byte < kStepBytes; byte += kSideBytes) {
      matrix::Operand rights[kAcross];
      OARLOCK_UNROLL
      for (int across = 0; across < kAcross; ++across) {
        rights[across] = load_right(stage + Tile::kRightOffset, across, byte);
      }
      OARLOCK_UNROLL
      for (int down = 0; down < kDown; ++down) {
        const matrix::Operand rows =
            matrix::load_left(left + (down * kSide * kLeftStride + byte), kLeftStride);
        OARLOCK_UNROLL
        for (int across = 0; across < kAcross; ++across) {
          matrix::multiply_add(sums_[down][across], rows, rights[across], T());
        }
      }
    }
  }

  template <class Visit>
  OARLOCK_DEVICE void for_each(Visit visit) const {
    OARLOCK_UNROLL
    for (int square = 0; square < kDown * kAcross; ++square) {
      const int down = square / kAcross;
      const int across = square % kAcross;
      OARLOCK_UNROLL
      for (int item = 0; item < matrix::kItems; ++item) {
        visit(first_row() + down * kSide + matrix::row_of(item),
              first_column() + across * kSide + matrix::column_of(item), sums_[down][across][item]);
      }
    }
  }

 private:
  using T = typename Tile::T;

  static constexpr int kSide = 16;
  static constexpr int kSideBytes = 32;
  static constexpr int kLeftStride = Tile::Left::kStride;
  static constexpr int kRightStride = Tile::Right::kStride;
  static constexpr int kWarpsDown = Tile::kRows == kTallRows ? 2 : 1;
  static constexpr int kWarpsAcross = Tile::kThreads / kWarp / kWarpsDown;
  static constexpr int kDown = Tile::kRows / kWarpsDown / kSide;
  static constexpr int kAcross = kTileColumns / kWarpsAcross / kSide;

  static OARLOCK_DEVICE int first_row() { return warp_index() / kWarpsAcross * kDown * kSide; }
  static OARLOCK_DEVICE int first_column() { return warp_index() % kWarpsAcross * kAcross * kSide; }

  static OARLOCK_DEVICE matrix::Operand load_right(const char* right, int across, int byte) {
    constexpr int kBytes = sizeof(T);
    const int column = first_column() + across * kSide;
    if constexpr (Tile::kIsAcross) {
      return matrix::load_right_transposed(right + (byte / kBytes * kRightStride + column * kBytes),
                                           kRightStride);
    } else {
      return matrix::load_right(right + (column * kRightStride + byte), kRightStride);
    }
  }

  typename Tile::Sum sums_[kDown][kAcross][matrix::kItems] = {};
};

/// Threads work in groups of 4 x 8, whose loads are broadcasts or fall in different banks.
template <class Tile>
class PlainSums {
 public:
  OARLOCK_DEVICE void add_step(const char* stage, Extent extent) {
    if (group_row() >= extent.rows || group_column() >= extent.columns) return;
    for (int byte = 0; byte < extent.depth * int{sizeof(T)}; byte += kPackBytes) {
      Words rights[kOwn];
      load_rights(stage + Tile::kRightOffset, byte, rights);
      OARLOCK_UNROLL
      for (int down = 0; down < kOwn; ++down) {
        // One row should not pay for sixteen.
        if (Tile::kRows == kFlatRows && down * kLanesDown >= extent.rows) continue;
        const auto left =
            *reinterpret_cast<const Words*>(stage + (row_of(down) * Tile::Left::kStride + byte));
        add_products(left, rights, sums_[down]);
      }
    }
  }

  template <class Visit>
  OARLOCK_DEVICE void for_each(Visit visit) const {
    OARLOCK_UNROLL
    for (int item = 0; item < kOwn * kOwn; ++item) {
      visit(row_of(item / kOwn), column_of(item % kOwn), sums_[item / kOwn][item % kOwn]);
    }
  }

  /// Calls visit(row, column, run) with packs of neighbouring sums, which it may change.
  template <class Visit>
  OARLOCK_DEVICE void for_each_run(Visit visit) {
    OARLOCK_UNROLL
    for (int first = 0; first < kOwn * kOwn; first += kRun) {
      Sum* sums = &sums_[first / kOwn][first % kOwn];
      Pack<Sum, kRun> run;
      OARLOCK_UNROLL
      for (int item = 0; item < kRun; ++item) {
        run.items[item] = sums[item];
      }
      visit(row_of(first / kOwn), column_of(first % kOwn), run);
      OARLOCK_UNROLL
      for (int item = 0; item < kRun; ++item) {
        sums[item] = run.items[item];
      }
    }
  }

 private:
  using T = typename Tile::T;
  using Sum = typename Tile::Sum;
  /// What one instruction multiplies.
  using Word = std::conditional_t<std::is_same_v<T, int8_t>, uint32_t, T>;
  using Words = Pack<Word>;

  static constexpr int kLanesDown = 4;
  static constexpr int kLanesAcross = 8;
  static constexpr int kGroup = kLanesDown * kLanesAcross;
  /// A thread has a square of sums with this side.
  static constexpr int kOwn = Tile::kRows == kTallRows ? 8 : 4;
  static constexpr int kGroupsAcross = kTileColumns / (kOwn * kLanesAcross);
  /// This many of a thread's columns are neighbours, so that one load brings them.
  static constexpr int kRun = Tile::kIsAcross ? smaller(kOwn, Words::kCount) : 1;

  static OARLOCK_DEVICE int group_row() {
    return thread_index() / kGroup / kGroupsAcross * kOwn * kLanesDown;
  }
  static OARLOCK_DEVICE int group_column() {
    return thread_index() / kGroup % kGroupsAcross * kOwn * kLanesAcross;
  }
  static OARLOCK_DEVICE int row_of(int down) {
    return group_row() + thread_index() % kGroup / kLanesAcross + down * kLanesDown;
  }
  static OARLOCK_DEVICE int column_of(int across) {
    const int run = thread_index() % kLanesAcross + across / kRun * kLanesAcross;
    return group_column() + run * kRun + across % kRun;
  }

  /// A pack along the depth for each of the thread's columns.
  static OARLOCK_DEVICE void load_rights(const char* right, int byte, Words (&rights)[kOwn]) {
    constexpr int kStride = Tile::Right::kStride;
    constexpr int kBytes = sizeof(T);
    OARLOCK_UNROLL
    for (int across = 0; across < kOwn; across += kRun) {
      if constexpr (Tile::kIsAcross) {
        const int first = byte / kBytes * kStride + column_of(across) * kBytes;
        OARLOCK_UNROLL
        for (int k = 0; k < Words::kCount; ++k) {
          const auto run = *reinterpret_cast<const Pack<T, kRun>*>(right + (first + k * kStride));
          OARLOCK_UNROLL
          for (int item = 0; item < kRun; ++item) {
            rights[across + item].items[k] = run.items[item];
          }
        }
      } else {
        rights[across] =
            *reinterpret_cast<const Words*>(right + (column_of(across) * kStride + byte));
      }
    }
  }

  static OARLOCK_DEVICE void add_products(const Words& left, const Words (&rights)[kOwn],
                                          Sum (&sums)[kOwn]) {
    OARLOCK_UNROLL
    for (int k = 0; k < Words::kCount; ++k) {
      OARLOCK_UNROLL
      for (int across = 0; across < kOwn; ++across) {
        Sum& sum = sums[across];
        if constexpr (std::is_same_v<T, int8_t>) {
          sum = dot4(left.items[k], rights[across].items[k], sum);
        } else {
          sum = multiply_add(widen(left.items[k]), widen(rights[across].items[k]), sum);
        }
      }
    }
  }

  Sum sums_[kOwn][kOwn] = {};
};

template <class Tile>
using TileSums = std::conditional_t<kHasMatrixUnit && sizeof(typename Tile::T) <= 2,
                                    MatrixUnitSums<Tile>, PlainSums<Tile>>;

}  // namespace oarlock::gpu
