// Choosing the tiles of the product that serves every mode, and the gradients too.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "backends/gpu/linear/product_kernels.h"

namespace oarlock::gpu::linear {

/// Splits the depth until the chip is full, while each part is still worth writing out.
inline Tiling tiling_of(const Product& product, int tile_rows, const Chip& chip) {
  const int64_t down = ceil_div(product.rows, tile_rows);
  const int64_t across = ceil_div(product.columns, kTileColumns);
  const int64_t step = kStepBytes / product.left.dtype.bytes();
  const int64_t steps = std::max<int64_t>(ceil_div(product.left.columns, step), 1);
  const int64_t fewest_steps = 2 + std::min<int64_t>(product.rows, tile_rows) / 16;
  const int64_t room = int64_t{chip.processors} * (tile_rows == kTallRows ? 2 : 4);
  const int64_t wanted = std::max({std::min(room / (down * across), steps / fewest_steps),
                                   ceil_div(steps * step, kMaxSplitDepth), int64_t{1}});
  const int64_t split_steps = ceil_div(steps, wanted);
  return {down, across, static_cast<int>(split_steps * step),
          static_cast<int>(ceil_div(steps, split_steps))};
}

inline bool suits_tall_tiles(const Product& product, const Chip& chip) {
  const Tiling tall = tiling_of(product, kTallRows, chip);
  return product.rows > int64_t{2} * kFlatRows &&
         tall.down * tall.across * tall.splits >= chip.processors / 2;
}

template <class Tile>
void run_tiles(const Call& call, Product product, const Result& result) {
  using Sum = typename Tile::Sum;
  const Chip chip = call.chip();
  const Tiling tiling = product.tiling = tiling_of(product, Tile::kRows, chip);
  if (tiling.splits > 1) {
    product.parts = call.room<Sum>(tiling.splits * product.rows * tiling.across * kTileColumns);
  }
  const int64_t blocks = tiling.down * tiling.across * tiling.splits;
  call.launch(multiply_tiles<Tile>, {blocks, Tile::kThreads, Tile::shared_bytes(chip)}, product,
              result);
  if (tiling.splits > 1) {
    constexpr int kBandBytes = kAddedRows * Band<TotalOf<Sum>>::kRowBytes;
    call.launch(add_parts<Sum>, {count_bands(product), kAddingThreads, kBandBytes}, product,
                result);
  }
}

template <class T, bool kIsAcross>
void multiply_lying(const Call& call, const Matrix& left, const Matrix& right,
                    const Result& result) {
  const Matrix lines = kIsAcross ? right : right.transposed();
  const Product product{.left = left,
                        .right = lines,
                        .right_has_packs = lines.has_packs(),
                        .rows = result.y.rows * result.digits,
                        .columns = result.y.columns * result.digits,
                        .tiling = {},
                        .parts = nullptr};
  if (suits_tall_tiles(product, call.chip())) {
    run_tiles<Tile<T, kTallRows, kIsAcross>>(call, product, result);
  } else {
    run_tiles<Tile<T, kFlatRows, kIsAcross>>(call, product, result);
  }
}

/// `left` must have packs. `right` has the same type and any strides, and is read where it lies.
/// Either may be padded with zeros.
inline void multiply(const Call& call, const Matrix& left, const Matrix& right,
                     const Result& result) {
  if (result.y.rows == 0 || result.y.columns == 0) return;
  if (left.dtype.is_integer()) return multiply_lying<int8_t, false>(call, left, right, result);
  dispatch<float, double, Float16, BFloat16>(left.dtype, [&]<class T>() {
    if (std::abs(right.column_stride) < std::abs(right.row_stride)) {
      multiply_lying<T, true>(call, left, right, result);
    } else {
      multiply_lying<T, false>(call, left, right, result);
    }
  });
}

}  // namespace oarlock::gpu::linear
