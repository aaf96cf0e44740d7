// A block takes a tile of the sums, over some or all of the depth. If the depth is split, a second
// kernel adds the parts in order.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/gpu/linear/results.h"
#include "backends/gpu/product/steps.h"

namespace oarlock::gpu::linear {

template <class Sum>
OARLOCK_DEVICE Quad<Sum>& part_at(const Product& product, int64_t split, Place place) {
  const int64_t row = split * product.rows + place.row;
  const int64_t offset = row * product.tiling.across * kTileColumns + place.column;
  return static_cast<Quad<Sum>*>(product.parts)[offset / kQuad];
}

template <class Sum>
OARLOCK_DEVICE void write_part(const Product& product, int64_t split, const Band<Sum>& band) {
  constexpr int kQuads = Band<Sum>::kQuadsInRow;
  for (const int quad : share_of_block(band.rows * kQuads)) {
    const int row = quad / kQuads;
    const int column = quad % kQuads * kQuad;
    part_at<Sum>(product, split, {band.corner.row + row, band.corner.column + column}) =
        band.quad(row, column);
  }
}

/// The sums go through shared memory, so that a warp writes whole rows, from one short loop.
template <class Tile>
OARLOCK_DEVICE void write_tile(const Product& product, const Result& result, Place corner,
                               int64_t split, const TileSums<Tile>& sums) {
  using Sum = typename Tile::Sum;
  // As many rows as fit where the stages were.
  constexpr int kBandRows = smaller<int>(Tile::kRows, kStages * 256 / int{sizeof(Sum)});
  static_assert(kBandRows * Band<Sum>::kRowBytes <= kStages * Tile::kStageBytes);

  const int rows = at_most(Tile::kRows, product.rows - corner.row);
  for (int first = 0; first < Tile::kRows && first < rows; first += kBandRows) {
    const Band<Sum> band{{corner.row + first, corner.column},
                         smaller<int>(rows - first, kBandRows)};
    sums.for_each([&](int row, int column, Sum sum) {
      if (kBandRows == Tile::kRows || row / kBandRows == first / kBandRows) {
        band.at(row - first, column) = sum;
      }
    });
    __syncthreads();
    if (product.tiling.splits == 1) {
      write_results(result, band);
    } else {
      write_part(product, split, band);
    }
    __syncthreads();
  }
}

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocksAtOnce)
    multiply_tiles(Product product, Result result) {
  const Tiling& tiling = product.tiling;
  const int64_t tiles = tiling.down * tiling.across;
  const int terms = kIsHalf<typename Tile::T> ? product.left.terms * product.right.terms : 1;
  for (const int64_t item : items_of_block(tiles * tiling.splits)) {
    const int64_t split = item / tiles;
    const Place corner = corner_of<Tile>(tiling, item - split * tiles);
    TileSums<Tile> sums;
    for (int term = terms - 1; term >= 0; --term) {
      add_split<Tile>(product, corner, split * tiling.split_depth, term, sums);
    }
    write_tile<Tile>(product, result, corner, split, sums);
  }
}

/// In adding the parts, a thread takes one quad of a band of this many rows.
inline constexpr int kAddedRows = 8;
inline constexpr int kAddingThreads = kAddedRows * kTileColumns / kQuad;

template <class Sum>
using TotalOf = std::conditional_t<std::is_integral_v<Sum>, int64_t, Sum>;

OARLOCK_ANYWHERE int64_t count_bands(const Product& product) {
  return ceil_div(product.rows, kAddedRows) * product.tiling.across;
}

template <class Sum>
__global__ void __launch_bounds__(kAddingThreads, 1) add_parts(Product product, Result result) {
  using Total = TotalOf<Sum>;
  const int row = thread_index() / Band<Total>::kQuadsInRow;
  const int column = thread_index() % Band<Total>::kQuadsInRow * kQuad;
  const int64_t across = product.tiling.across;
  for (const int64_t number : items_of_block(count_bands(product))) {
    const Place corner{number / across * kAddedRows, number % across * kTileColumns};
    const Band<Total> band{corner, at_most(kAddedRows, product.rows - corner.row)};
    const int splits = row < band.rows ? product.tiling.splits : 0;
    Quad<Total> total{};
    for (int split = 0; split < splits; ++split) {
      const Quad<Sum> part =
          part_at<Sum>(product, split, {corner.row + row, corner.column + column});
      OARLOCK_UNROLL
      for (int item = 0; item < kQuad; ++item) {
        total.items[item] += part.items[item];
      }
    }
    band.quad(row, column) = total;
    __syncthreads();
    write_results(result, band);
    __syncthreads();
  }
}

}  // namespace oarlock::gpu::linear
