// A batch of large matrix products, whose matrices are the terms of a Matrix.
#pragma once

#include "backends/gpu/inverse/arithmetic.h"
#include "backends/gpu/product/steps.h"

namespace oarlock::gpu::inversion {

/// The wider types have fewer sums to a thread, for the registers' sake.
template <class T>
using TileOf = Tile<T, sizeof(T) == sizeof(float) ? kTallRows : kShortRows, /*kLiesAcross=*/true>;

enum class Outcome : uint8_t { kSums, kNegatedSums, kAddedSums };

struct Destination {
  Matrix matrix;
  Outcome outcome;
  /// The tiles that start at this column are left as they are.
  int skipped_column = -1;
};

template <class T>
Matrix batch_at(const T* data, int64_t count, int64_t rows, int64_t columns, int64_t row_stride,
                int64_t matrix_stride) {
  return {.data = const_cast<T*>(data),
          .dtype = dtype_of<T>(),
          .rows = rows,
          .columns = columns,
          .row_stride = row_stride,
          .terms = static_cast<int>(count),
          .term_stride = matrix_stride};
}

template <class T>
OARLOCK_DEVICE void deliver_tile(const Destination& to, int index, Place corner,
                                 TileSums<TileOf<T>>& sums) {
  const int rows = at_most(TileOf<T>::kRows, to.matrix.rows - corner.row);
  const int columns = at_most(kTileColumns, to.matrix.columns - corner.column);
  const auto pair_with_entries = [&](auto visit) {
    sums.for_each_run([&](int row, int column, Pack<T>& run) {
      if (row >= rows) return;
      visit(run, to.matrix.at<T>(corner.row + row, corner.column + column, index),
            columns - column);
    });
  };
  // Added last, a large entry is rounded once. All are loaded before any is stored.
  if (to.outcome != Outcome::kSums) {
    const bool adds = to.outcome == Outcome::kAddedSums;
    pair_with_entries([&](Pack<T>& run, const T* entries, int count) {
      const Pack<T> old = load_pack(entries, adds ? count : 0);
      OARLOCK_UNROLL
      for (int item = 0; item < Pack<T>::kCount; ++item) {
        run.items[item] = choose(adds, run.items[item] + old.items[item], -run.items[item]);
      }
    });
  }
  pair_with_entries(
      [](const Pack<T>& run, T* entries, int count) { store_pack(entries, count, run); });
}

template <class T>
__global__ void __launch_bounds__(TileOf<T>::kThreads, TileOf<T>::kBlocksAtOnce)
    multiply_batch(Product product, Destination to) {
  const Tiling& tiling = product.tiling;
  const int64_t tiles = tiling.down * tiling.across;
  for (const int64_t item : items_of_block(tiles * to.matrix.terms)) {
    const auto index = static_cast<int>(item / tiles);
    const Place corner = corner_of<TileOf<T>>(tiling, item - index * tiles);
    if (corner.column == to.skipped_column) continue;
    TileSums<TileOf<T>> sums;
    for (int64_t first = 0; first < product.left.columns; first += tiling.split_depth) {
      add_split<TileOf<T>>(product, corner, first, index, sums);
    }
    deliver_tile<T>(to, index, corner, sums);
  }
}

/// `left` must have packs.
template <class T>
void multiply(const Call& call, const Matrix& left, const Matrix& right, const Destination& to) {
  const Matrix& result = to.matrix;
  const Tiling tiling{ceil_div(result.rows, TileOf<T>::kRows),
                      ceil_div(result.columns, kTileColumns), kMaxSplitDepth, 1};
  const Product product{left,   right,  right.has_packs(), result.rows, result.columns,
                        tiling, nullptr};
  call.launch(multiply_batch<T>,
              {tiling.down * tiling.across * result.terms, TileOf<T>::kThreads,
               TileOf<T>::shared_bytes(call.chip())},
              product, to);
}

}  // namespace oarlock::gpu::inversion
