// Inverting one matrix in columns, with the linear layer's products doing the bulk of a large one.
//
// A panel of columns is eliminated by itself, and its steps are then taken on the other columns as
// one product, in the form that columns.h describes.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <limits>
#include <utility>

#include "backends/cpu/inverse/micro_kernels.h"
#include "base/arithmetic.h"
#include "base/memory.h"
#include "base/parallel.h"

namespace oarlock::cpu {

/// Scratch for matrices of one order. No result depends on the number of threads.
template <class Real>
class BlockedInverse {
 public:
  BlockedInverse(int n, int parts, const InverseKernels<Real>& kernels, int threads)
      : kernels_(kernels),
        n_(n),
        parts_(parts),
        threads_(threads),
        width_(round_up(n, kColumnsPerStep)),
        height_(round_up(n, is_blocked() ? kCacheLineBytes / sizeof(Real) : kernels.lanes)),
        stride_(skewed_stride<Real>(height_)),
        reals_((width_ + 2) * parts + 2, stride_),
        integers_(2, width_),
        matrix_{.n = n,
                .height = height_,
                .stride = stride_,
                .planes = reals_.data() + stride_,
                .stamps = reals_.data(),
                .pivots = integers_.data(),
                .largest_pivot = &largest_pivot_},
        zeros_(matrix_.planes + stride_ * width_ * parts),
        spare_(zeros_ + stride_ * parts),
        squares_(spare_ + stride_ * parts) {
    std::fill(zeros_, spare_, Real{0});
    std::fill_n(matrix_.pivots, width_, 0);
  }

  BlockedInverse(const BlockedInverse&) = delete;
  BlockedInverse& operator=(const BlockedInverse&) = delete;

  /// Strides count reals.
  void load(const Real* rows, int64_t stride) {
    for_each_row_group(height_, [&](int first) {
      std::array<const Real*, kMostLanes> group;
      for (int lane = 0; lane < kernels_.lanes; ++lane) {
        group[lane] = first + lane < n_ ? rows + (first + lane) * stride : zeros_;
      }
      squares_[first] = kernels_.load_rows(matrix_, first, group.data());
    });
    std::fill(matrix_.planes + stride_ * n_ * parts_, zeros_, Real{0});
    std::fill_n(matrix_.stamps, n_, std::numeric_limits<Real>::max());
    std::fill(matrix_.stamps + n_, matrix_.stamps + height_, Real{kPaddingStamp});
  }

  /// Returns whether every pivot was a normal number. If not, there is nothing to store.
  bool invert() {
    largest_pivot_ = 0;
    if (!is_blocked()) return kernels_.eliminate(matrix_, 0, width_);
    const int panels = ceil_div(width_ * parts_, kPanelPlanes);
    const int size = round_up(ceil_div(width_, panels), kColumnsPerStep);
    for (Columns done{0, 0}; done.first < width_;) {
      const Columns next{done.end, std::min(done.end + size, width_)};
      if (!advance(done, next)) return false;
      done = next;
    }
    return true;
  }

  void store(Real* rows, int64_t stride) {
    // The row that was step k's pivot is the inverse's row k, and column k is that row's column.
    int32_t* const steps = matrix_.pivots + width_;
    for (int step = 0; step < n_; ++step) {
      steps[matrix_.pivots[step]] = step;
    }
    for_each_row_group(n_, [&](int first) {
      std::array<Real*, kMostLanes> group;
      for (int lane = 0; lane < kernels_.lanes; ++lane) {
        group[lane] = first + lane < n_ ? rows + steps[first + lane] * stride : spare_;
      }
      squares_[first] = kernels_.store_rows(matrix_, first, steps, group.data());
    });
  }

  /// Of the matrix once it is loaded, and of its inverse afterwards.
  [[nodiscard]] Real one_norm() const { return kernels_.one_norm(matrix_); }

  /// Of the rows that were last loaded or stored, with a few counted twice.
  [[nodiscard]] Real sum_of_squares() const {
    Real sum = 0;
    for (int first = 0; first < n_; first += kernels_.lanes) {
      sum += squares_[first];
    }
    return sum;
  }

  [[nodiscard]] Real largest_pivot() const { return largest_pivot_; }

 private:
  // All three count planes. A panel, the depth of the large products, is halved down to leaves.
  static constexpr int kPanelPlanes = 128;
  static constexpr int kLeafPlanes = 16;
  // A product takes this many at a time, whose factors stay in the first cache.
  static constexpr int kChunkPlanes = 48;

  static constexpr int64_t kFactorStride = kPanelPlanes + 16;
  static constexpr int kMostLanes = 16;
  static constexpr int64_t kChunksInARow = 4;

  // Between an unused row's stamp and that of step 0.
  static constexpr double kPaddingStamp = -0.5;

  struct Columns {
    int first;
    int end;
  };

  [[nodiscard]] bool is_blocked() const { return n_ > kernels_.most_in_columns; }

  template <class Visit>
  void for_each_row_group(int rows, const Visit& visit) const {
    const auto task = [&](int64_t group) { visit(static_cast<int>(group) * kernels_.lanes); };
    if (threads_ > 1) {
      return parallel_for(ceil_div(rows, kernels_.lanes), threads_, std::cref(task));
    }
    for (int first = 0; first < rows; first += kernels_.lanes) {
      visit(first);
    }
  }

  bool eliminate(Columns panel, Real* factors) const {
    const int size = panel.end - panel.first;
    if (size * parts_ <= kLeafPlanes) return kernels_.eliminate(matrix_, panel.first, panel.end);
    const Columns left{panel.first, panel.first + round_up(size / 2, kColumnsPerStep)};
    const Columns right{left.end, panel.end};
    if (!eliminate(left, factors)) return false;
    apply(left, right, factors);
    if (!eliminate(right, factors)) return false;
    apply(right, left, factors);
    return true;
  }

  /// Takes the steps of `done` on all the other columns. Meanwhile one thread runs ahead, and
  /// eliminates the next panel.
  bool advance(Columns done, Columns next) const {
    const int chunk = kChunkPlanes / parts_;
    const int after = done.end == 0 ? 0 : ceil_div(width_ - next.end, chunk);
    bool worked = true;
    parallel_workers(1 + after + ceil_div(done.first, chunk), threads_, [&](TaskQueue& queue) {
      const Buffer<Real> factors(kChunkPlanes, kFactorStride);
      while (queue.take(kChunksInARow)) {
        const int number = static_cast<int>(queue.task()) - 1;
        if (number < 0) {
          apply(done, next, factors.data());
          worked = eliminate(next, factors.data());
          continue;
        }
        const int first = number < after ? next.end + number * chunk : (number - after) * chunk;
        const int end = std::min(first + chunk, number < after ? width_ : done.first);
        apply(done, {first, end}, factors.data());
      }
    });
    return worked;
  }

  void apply(Columns steps, Columns targets, Real* factors) const {
    constexpr int64_t kBytes = sizeof(Real);
    constexpr int kLine = kCacheLineBytes / kBytes;
    const Multiplier& multiplier = kernels_.products->template of<Real>().multiply;
    steps.end = std::min(steps.end, n_);
    targets.end = std::min(targets.end, n_);
    Tile tile{};
    tile.x_stride = kFactorStride * kBytes;
    tile.line_stride = tile.totals_stride = tile.ahead_step = stride_ * kBytes;
    tile.panel_stride = kCacheLineBytes;
    tile.lines = int64_t{steps.end - steps.first} * parts_;
    const int chunk = kChunkPlanes / parts_;
    for (int first = targets.first; first < targets.end && tile.lines > 0; first += chunk) {
      const int planes = std::min(chunk, targets.end - first) * parts_;
      take_factors(steps, {first, first + planes / parts_}, factors);
      for (int row = 0; row < height_; row += multiplier.panels * kLine) {
        Real* const strip = matrix_.planes + row;
        tile.panels = std::min(multiplier.panels, (height_ - row) / kLine);
        tile.w = reinterpret_cast<const std::byte*>(strip + stride_ * steps.first * parts_);
        for (int plane = 0; plane < planes; plane += multiplier.rows) {
          // The first tile fetches the next strip from afar, and the rest keep ahead of themselves.
          tile.ahead =
              tile.w + (plane == 0 ? tile.panels * kCacheLineBytes : kNearLines * tile.line_stride);
          tile.x = reinterpret_cast<const std::byte*>(factors + plane * kFactorStride);
          tile.totals = reinterpret_cast<std::byte*>(strip + stride_ * (first * parts_ + plane));
          multiplier.by_rows[std::min(multiplier.rows, planes - plane) - 1](tile);
        }
      }
    }
  }

  /// Moves the pivot rows' entries out of the targets. A complex one becomes the real 2 x 2 matrix
  /// that multiplies like it, so the real product serves at its full rate.
  void take_factors(Columns steps, Columns targets, Real* factors) const {
    const int32_t* const pivots = matrix_.pivots + steps.first;
    const int64_t count = steps.end - steps.first;
    for (int target = targets.first; target < targets.end; ++target) {
      Real* const column = matrix_.planes + stride_ * target * parts_;
      if (parts_ == 1) {
        for (int64_t step = 0; step < count; ++step) {
          factors[step] = std::exchange(column[pivots[step]], 0);
        }
      } else {
        for (int64_t step = 0; step < count; ++step) {
          const Real real = std::exchange(column[pivots[step]], 0);
          const Real imaginary = std::exchange(column[stride_ + pivots[step]], 0);
          factors[2 * step] = factors[kFactorStride + 2 * step + 1] = real;
          factors[2 * step + 1] = -imaginary;
          factors[kFactorStride + 2 * step] = imaginary;
        }
      }
      factors += parts_ * kFactorStride;
    }
  }

  const InverseKernels<Real>& kernels_;
  int n_;
  int parts_;
  int threads_;
  /// n with its padding.
  int width_;
  int height_;
  int64_t stride_;
  Buffer<Real> reals_;
  Buffer<int32_t> integers_;
  ColumnMatrix<Real> matrix_;
  /// What padding rows are read from, and written to.
  Real* zeros_;
  Real* spare_;
  /// For each group of rows, at its first.
  Real* squares_;
  Real largest_pivot_ = 0;
};

}  // namespace oarlock::cpu
