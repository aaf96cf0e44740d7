// A batch of large matrix products, in tiles that spread over the whole GPU.
#pragma once

#include "backends/gpu/call.h"
#include "backends/gpu/inverse/arithmetic.h"
#include "backends/gpu/threads.h"

namespace oarlock::gpu::inversion {

/// Its lines are the result's rows if it is on the left, and else its columns.
template <class T>
struct Factor {
  const T* data;
  int64_t matrix_stride;
  int64_t line_stride;
  int64_t depth_stride;
  T signs = from_parts<T>(1, 1);
};

template <class T>
struct Product {
  Factor<T> left;
  Factor<T> right;
  T* result;
  int64_t matrix_stride;
  int64_t row_stride;
  int64_t count;
  int rows;
  int columns;
  int depth;
  bool adds_to_result = false;
  /// The tiles that start at this column are left as they are.
  int skipped_column = -1;
};

/// Each thread keeps 64 registers of sums. The wider types need more than 128 in all, so they have
/// smaller blocks, of which three may fit a processor.
template <class T>
struct Tiling {
  static constexpr int kDown = sizeof(T) == 4 ? 16 : 8;
  static constexpr int kAcross = 16;
  static constexpr int kThreads = kDown * kAcross;
  static constexpr int kResidentBlocks = std::is_same_v<T, double> ? 3 : 2;
  static constexpr int kOwnRows = sizeof(T) == 16 ? 4 : 8;
  static constexpr int kOwnColumns = sizeof(T) == 4 ? 8 : 4;
  static constexpr int kRows = kDown * kOwnRows;
  static constexpr int kColumns = kAcross * kOwnColumns;
  static constexpr int kDepth = 8;
};

/// A factor's lines at kDepth depths. One more pack puts each depth in other banks.
template <class T, int kLines>
using Slice = Pack<T>[Tiling<T>::kDepth][kLines / Pack<T>::kCount + 1];

template <class T>
struct Slices {
  Slice<T, Tiling<T>::kRows> left;
  Slice<T, Tiling<T>::kColumns> right;
};

/// Brings a factor's slices to shared memory, by way of registers, so that loads overlap the sums.
template <class T, int kLines>
class SliceLoader {
 public:
  OARLOCK_DEVICE SliceLoader(const Factor<T>& factor, int64_t index, int first_line, int lines)
      : factor_(factor),
        // Neighbouring threads go whichever way the factor is contiguous.
        line_(factor.depth_stride == 1 ? thread_index() / kDepth : thread_index() % kLineStep),
        depth_(factor.depth_stride == 1 ? thread_index() % kDepth : thread_index() / kLineStep),
        lines_left_(lines - first_line - line_),
        next_(factor.data + index * factor.matrix_stride +
              (first_line + line_) * factor.line_stride + depth_ * factor.depth_stride) {}

  OARLOCK_DEVICE void fetch(int depth_left) {
    const T* entry = next_;
    OARLOCK_UNROLL
    for (int own = 0; own < kShare; ++own, entry += kLineStep * factor_.line_stride) {
      const bool is_inside = own * kLineStep < lines_left_ && depth_ < depth_left;
      fetched_[own] = is_inside ? *entry : T{};
    }
    next_ += kDepth * factor_.depth_stride;
  }

  OARLOCK_DEVICE void deliver(Slice<T, kLines>& slice) const {
    T* const to = reinterpret_cast<T*>(slice[depth_]);
    OARLOCK_UNROLL
    for (int own = 0; own < kShare; ++own) {
      to[line_ + own * kLineStep] = with_signs(fetched_[own], factor_.signs);
    }
  }

 private:
  static constexpr int kDepth = Tiling<T>::kDepth;
  static constexpr int kLineStep = Tiling<T>::kThreads / kDepth;
  static constexpr int kShare = kLines / kLineStep;

  Factor<T> factor_;
  int line_;
  int depth_;
  int lines_left_;
  const T* next_;
  T fetched_[kShare];
};

/// One thread's sums. Its rows are neighbours, to be read as packs. Its columns are kAcross apart,
/// so that the result's loads and stores coalesce at any alignment.
template <class T>
class TileSums {
 public:
  OARLOCK_DEVICE void add(const Slices<T>& slices) {
    constexpr int kCount = Pack<T>::kCount;
    OARLOCK_UNROLL
    for (int depth = 0; depth < Tiling<T>::kDepth; ++depth) {
      const T* const right = reinterpret_cast<const T*>(slices.right[depth]) + first_column();
      OARLOCK_UNROLL
      for (int top = 0; top < kOwnRows; top += kCount) {
        const Pack<T> left = slices.left[depth][first_row() / kCount + top / kCount];
        OARLOCK_UNROLL
        for (int place = 0; place < kCount * kOwnColumns; ++place) {
          const int row = place / kOwnColumns;
          const int column = place % kOwnColumns;
          T& sum = sums_[top + row][column];
          sum = multiply_add(left.items[row], right[int64_t{column} * kAcross], sum);
        }
      }
    }
  }

  /// Calls visit(sum, entry) for those within the `rows` and `columns` that follow the corner.
  template <class Visit>
  OARLOCK_DEVICE void pair_with(T* corner, int64_t stride, int rows, int columns, Visit visit) {
    T* entries = corner + (first_row() * stride + first_column());
    OARLOCK_UNROLL
    for (int row = 0; row < kOwnRows; ++row, entries += stride) {
      const int width = row < rows - first_row() ? columns - first_column() : 0;
      OARLOCK_UNROLL
      for (int column = 0; column < kOwnColumns; ++column) {
        if (column * kAcross < width) {
          visit(sums_[row][column], entries[int64_t{column} * kAcross]);
        }
      }
    }
  }

 private:
  static constexpr int kAcross = Tiling<T>::kAcross;
  static constexpr int kOwnRows = Tiling<T>::kOwnRows;
  static constexpr int kOwnColumns = Tiling<T>::kOwnColumns;

  static OARLOCK_DEVICE int first_row() { return thread_index() / kAcross * kOwnRows; }
  static OARLOCK_DEVICE int first_column() { return thread_index() % kAcross; }

  T sums_[kOwnRows][kOwnColumns] = {};
};

template <class T>
OARLOCK_DEVICE void multiply_tile(const Product<T>& product, int64_t index, int row, int column) {
  using Tile = Tiling<T>;
  SliceLoader<T, Tile::kRows> left(product.left, index, row, product.rows);
  SliceLoader<T, Tile::kColumns> right(product.right, index, column, product.columns);
  TileSums<T> sums;
  T* const corner =
      product.result + index * product.matrix_stride + row * product.row_stride + column;
  const auto with_result = [&](auto visit) {
    sums.pair_with(corner, product.row_stride, product.rows - row, product.columns - column, visit);
  };

  left.fetch(product.depth);
  right.fetch(product.depth);
  // Two buffers are used in turn, so one barrier serves.
  for (int rest = product.depth, half = 0; rest > 0; rest -= Tile::kDepth, half ^= 1) {
    Slices<T>& slices = shared_memory<Slices<T>>()[half];
    left.deliver(slices.left);
    right.deliver(slices.right);
    __syncthreads();
    left.fetch(rest - Tile::kDepth);
    right.fetch(rest - Tile::kDepth);
    sums.add(slices);
  }
  // Added last, a large entry is rounded once. All are loaded before any is stored.
  if (product.adds_to_result) with_result([](T& sum, const T& entry) { sum = sum + entry; });
  with_result([](const T& sum, T& entry) { entry = sum; });
  __syncthreads();
}

template <class T>
__global__ __launch_bounds__(Tiling<T>::kThreads,
                             Tiling<T>::kResidentBlocks) void multiply_tiles(Product<T> product,
                                                                             int down, int across) {
  const int tiles = down * across;
  for (const int64_t item : items_of_block(product.count * tiles)) {
    const auto tile = static_cast<int>(item % tiles);
    const int column = tile % across * Tiling<T>::kColumns;
    if (column == product.skipped_column) continue;
    multiply_tile(product, item / tiles, tile / across * Tiling<T>::kRows, column);
  }
}

template <class T>
void multiply(const Call& call, const Product<T>& product) {
  const int down = ceil_div(product.rows, Tiling<T>::kRows);
  const int across = ceil_div(product.columns, Tiling<T>::kColumns);
  call.launch(multiply_tiles<T>,
              {product.count * down * across, Tiling<T>::kThreads, 2 * sizeof(Slices<T>)}, product,
              down, across);
}

}  // namespace oarlock::gpu::inversion
