// The one tiled matrix product. A block sums a tile, a step of the depth at a time, and what
// becomes of the sums is up to each operator's kernel.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/gpu/product/sums.h"

namespace oarlock::gpu {

// Blocks that run together share this many rows of tiles, whose operands then stay in the cache.
inline constexpr int kRowsOfTilesTogether = 8;

struct Tiling {
  int64_t down;
  int64_t across;
  int split_depth;
  int splits;
};

struct Product {
  /// It has packs.
  Matrix left;
  /// Transposed, unless it lies across.
  Matrix right;
  bool right_has_packs;
  /// Of the sums.
  int64_t rows;
  int64_t columns;
  Tiling tiling;
  /// [splits, rows, whole tiles of columns], if blocks share a tile's depth.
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

}  // namespace oarlock::gpu
