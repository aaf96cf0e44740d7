// A block takes a tile of the sums, over some or all of the depth. If the depth is split, a second
// kernel adds the parts in order.
#include <cstdlib>

#include "backends/gpu/linear/product.h"
#include "backends/gpu/linear/results.h"
#include "backends/gpu/linear/sums.h"

namespace oarlock::gpu::linear {
namespace {

// Products of bytes reach 2^14, so the sums of one split fit in 32 bits.
constexpr int64_t kMaxSplitDepth = 1 << 16;
// Blocks that run together share this many rows of tiles, whose operands then stay in the cache.
constexpr int kRowsOfTilesTogether = 8;

struct Tiling {
  int64_t down;
  int64_t across;
  int64_t split_depth;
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

OARLOCK_DEVICE int at_most(int limit, int64_t count) {
  return static_cast<int>(smaller<int64_t>(count, limit));
}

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
  using T = typename Tile::T;
  const Matrix left = product.left.term<T>(term);
  const Matrix right = product.right.term<T>(term);
  const bool right_has_packs = std::is_same_v<T, int8_t> || product.right_has_packs;
  const auto depth = static_cast<int>(smaller(product.tiling.split_depth, left.columns - first));
  const int rows = at_most(Tile::kRows, product.rows - corner.row);
  const int columns = at_most(kTileColumns, product.columns - corner.column);

  typename Tile::Left left_patch;
  typename Tile::Right right_patch;
  const auto stage_of = [](int k) {
    return shared_memory<char>() + k / Tile::kDepth % kStages * Tile::kStageBytes;
  };
  const auto right_corner = [&](int k) {
    return Tile::kIsAcross ? Place{first + k, corner.column} : Place{corner.column, first + k};
  };
  const auto start = [&](int k) {
    if (k >= depth) return;
    left_patch.start(left, {corner.row, first + k}, stage_of(k));
    if (right_has_packs)
      right_patch.start(right, right_corner(k), stage_of(k) + Tile::kRightOffset);
  };

  start(0);
  for (int k = 0; k < depth; k += Tile::kDepth) {
    char* stage = stage_of(k);
    if (right_has_packs) {
      right_patch.finish(stage + Tile::kRightOffset);
    } else {
      Tile::Right::gather(right, right_corner(k), stage + Tile::kRightOffset);
    }
    left_patch.finish(stage);
    __syncthreads();
    start(k + Tile::kDepth);
    sums.add_step(stage, {rows, columns, smaller(depth - k, int{Tile::kDepth})});
    if (kStages == 1 || k + Tile::kDepth >= depth) __syncthreads();
  }
}

template <class Sum>
OARLOCK_DEVICE Sum* part_at(const Product& product, int64_t split, Place place) {
  const int64_t row = split * product.rows + place.row;
  return static_cast<Sum*>(product.parts) + row * product.tiling.across * kTileColumns +
         place.column;
}

template <class Sum>
OARLOCK_DEVICE void write_part(const Product& product, int64_t split, const Band<Sum>& band) {
  constexpr int kQuads = kTileColumns / kQuad;
  for (const int quad : share_of_block(band.rows * kQuads)) {
    const int row = quad / kQuads;
    const int column = quad % kQuads * kQuad;
    Sum* to = part_at<Sum>(product, split, {band.corner.row + row, band.corner.column + column});
    *reinterpret_cast<Quad<Sum>*>(to) = band.template total<Sum>(row, column);
  }
}

/// The sums go through shared memory, so that a warp writes whole rows, from one short loop.
template <class Tile>
OARLOCK_DEVICE void write_tile(const Product& product, const Result& result, Place corner,
                               int64_t split, const TileSums<Tile>& sums) {
  using Sum = typename Tile::Sum;
  constexpr int kStride = kTileColumns + 8;
  constexpr int kBandRows = smaller<int>(Tile::kRows, kStages * 256 / sizeof(Sum));
  static_assert(kBandRows * kStride * sizeof(Sum) <= kStages * Tile::kStageBytes);

  Sum* shared = shared_memory<Sum>();
  const int rows = at_most(Tile::kRows, product.rows - corner.row);
  for (int first = 0; first < Tile::kRows && first < rows; first += kBandRows) {
    sums.for_each([&](int row, int column, Sum sum) {
      if (kBandRows == Tile::kRows || row / kBandRows == first / kBandRows) {
        shared[(row - first) * kStride + column] = sum;
      }
    });
    __syncthreads();
    const Band<Sum> band{
        {corner.row + first, corner.column}, smaller(rows - first, +kBandRows), shared, kStride};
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

constexpr int kAddingThreads = 256;

OARLOCK_ANYWHERE int64_t count_bands(const Product& product) {
  return ceil_div(product.rows, kFlatRows) * product.tiling.across;
}

template <class Sum>
__global__ void __launch_bounds__(kAddingThreads) add_parts(Product product, Result result) {
  const int64_t across = product.tiling.across;
  const int64_t stride = across * kTileColumns;
  for (const int64_t band : items_of_block(count_bands(product))) {
    const Place corner{band / across * kFlatRows, band % across * kTileColumns};
    write_results(result, Band<Sum>{corner, at_most(kFlatRows, product.rows - corner.row),
                                    part_at<Sum>(product, 0, corner), stride, product.tiling.splits,
                                    product.rows * stride});
  }
}

/// Splits the depth until the chip is full, while each part is still worth writing out.
Tiling tiling_of(const Product& product, int tile_rows, const Chip& chip) {
  const int64_t down = ceil_div(product.rows, tile_rows);
  const int64_t across = ceil_div(product.columns, kTileColumns);
  const int64_t step = kStepBytes / bytes_of(product.left.format);
  const int64_t steps = std::max<int64_t>(ceil_div(product.left.columns, step), 1);
  const int64_t fewest_steps = 2 + std::min<int64_t>(product.rows, tile_rows) / 16;
  const int64_t room = int64_t{chip.processors} * (tile_rows == kTallRows ? 2 : 4);
  const int64_t wanted = std::max({std::min(room / (down * across), steps / fewest_steps),
                                   ceil_div(steps * step, kMaxSplitDepth), int64_t{1}});
  const int64_t split_steps = ceil_div(steps, wanted);
  return {down, across, split_steps * step, static_cast<int>(ceil_div(steps, split_steps))};
}

bool suits_tall_tiles(const Product& product, const Chip& chip) {
  const Tiling tall = tiling_of(product, kTallRows, chip);
  return product.rows > int64_t{2} * kFlatRows &&
         tall.down * tall.across * tall.splits >= chip.processors / 2;
}

template <class Tile>
void run_tiles(const Call& call, const Queue& queue, Product product, const Result& result) {
  using Sum = typename Tile::Sum;
  const Chip chip = queue.chip();
  const Tiling tiling = product.tiling = tiling_of(product, Tile::kRows, chip);
  if (tiling.splits > 1) {
    product.parts = scratch<Sum>(call, tiling.splits * product.rows * tiling.across * kTileColumns);
  }
  const int stages = kCopiesInBackground && 2 * Tile::kStageBytes <= chip.shared_bytes ? 2 : 1;
  const int64_t blocks = tiling.down * tiling.across * tiling.splits;
  queue.launch(multiply_tiles<Tile>, {blocks, Tile::kThreads, stages * Tile::kStageBytes}, product,
               result);
  if (tiling.splits > 1) {
    queue.launch(add_parts<Sum>, {count_bands(product), kAddingThreads}, product, result);
  }
}

template <class T, bool kIsAcross>
void multiply_lying(const Call& call, const Matrix& left, const Matrix& right,
                    const Result& result) {
  const Queue queue(call);
  const Matrix lines = kIsAcross ? right : right.transposed();
  const Product product{.left = left,
                        .right = lines,
                        .right_has_packs = lines.has_packs(),
                        .rows = result.y.rows * result.digits,
                        .columns = result.y.columns * result.digits,
                        .tiling = {},
                        .parts = nullptr};
  if (suits_tall_tiles(product, queue.chip())) {
    run_tiles<Tile<T, kTallRows, kIsAcross>>(call, queue, product, result);
  } else {
    run_tiles<Tile<T, kFlatRows, kIsAcross>>(call, queue, product, result);
  }
}

template <class T>
void multiply_floats(const Call& call, const Matrix& left, const Matrix& right,
                     const Result& result) {
  if (std::abs(right.column_stride) < std::abs(right.row_stride)) {
    multiply_lying<T, true>(call, left, right, result);
  } else {
    multiply_lying<T, false>(call, left, right, result);
  }
}

}  // namespace

void multiply(const Call& call, const Matrix& left, const Matrix& right, const Result& result) {
  if (result.y.rows == 0 || result.y.columns == 0) return;
  switch (left.format) {
    case Format::kFloat32:
      return multiply_floats<float>(call, left, right, result);
    case Format::kFloat64:
      return multiply_floats<double>(call, left, right, result);
    case Format::kFloat16:
      return multiply_floats<Float16>(call, left, right, result);
    case Format::kBFloat16:
      return multiply_floats<BFloat16>(call, left, right, result);
    default:
      return multiply_lying<int8_t, false>(call, left, right, result);
  }
}

}  // namespace oarlock::gpu::linear
