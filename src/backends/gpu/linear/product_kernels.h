// A block takes a tile of the sums, over some or all of the depth. If the depth is split, a second
// kernel adds the parts in order.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/gpu/linear/results.h"
#include "backends/gpu/linear/sums.h"

namespace oarlock::gpu::linear {

// Blocks that run together share this many rows of tiles, whose operands then stay in the cache.
inline constexpr int kRowsOfTilesTogether = 8;

struct Tiling {
  int64_t down;
  int64_t across;
  int split_depth;
  int splits;
};

struct Product {
  Matrix left;
  /// Transposed, unless it lies across.
  Matrix right;
  bool right_has_packs;
  /// Of the sums.
  int64_t rows;
  int64_t columns;
  Tiling tiling;
  /// [splits, rows, whole tiles of columns], if the depth is split.
  void* parts;
};

template <class Tile>
OARLOCK_DEVICE Place corner_of(const Tiling& tiling, int64_t tile) {
  const int64_t together = kRowsOfTilesTogether * tiling.across;
  const int64_t first_row = tile / together * kRowsOfTilesTogether;
  const int height = at_most(kRowsOfTilesTogether, tiling.down - first_row);
  const auto within = static_cast<int>(tile - first_row * tiling.across);
  return {(first_row + within % height) * Tile::kRows, int64_t{within / height} * kTileColumns};
}

/// While the block multiplies one step, the next is on its way.
template <class Tile>
OARLOCK_DEVICE void add_split(const Product& product, Place corner, int64_t first, int term,
                              TileSums<Tile>& sums) {
  const bool right_has_packs = std::is_same_v<typename Tile::T, int8_t> || product.right_has_packs;
  const int depth = at_most(product.tiling.split_depth, product.left.columns - first);
  const int rows = at_most(Tile::kRows, product.rows - corner.row);
  const int columns = at_most(kTileColumns, product.columns - corner.column);
  typename Tile::Left left(product.left, {corner.row, first}, term);
  typename Tile::Right right(
      product.right, Tile::kIsAcross ? Place{first, corner.column} : Place{corner.column, first},
      term);

  const auto stage_of = [](int k) {
    return shared_memory<char>() + k / Tile::kDepth % kStages * Tile::kStageBytes;
  };
  const auto start = [&](int k) {
    if (k >= depth) return;
    left.start(stage_of(k));
    if (right_has_packs) right.start(stage_of(k) + Tile::kRightOffset);
  };

  start(0);
  for (int k = 0; k < depth; k += Tile::kDepth) {
    char* stage = stage_of(k);
    if (right_has_packs) {
      right.finish(stage + Tile::kRightOffset);
    } else {
      right.gather(stage + Tile::kRightOffset);
    }
    left.finish(stage);
    __syncthreads();
    left.advance();
    right.advance();
    start(k + Tile::kDepth);
    sums.add_step(stage, {rows, columns, smaller<int>(depth - k, Tile::kDepth)});
    // With two stages, the next step's barrier is enough.
    if (kStages == 1 || k + Tile::kDepth >= depth) __syncthreads();
  }
}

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
