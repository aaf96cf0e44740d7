// One matrix in columns, with the linear layer's products doing the bulk of a large one.
//
// A panel of columns is eliminated by itself, and its steps are then taken on the other columns as
// one product. The inverse, LU and Cholesky differ in what a step is.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <numeric>

#include "backends/cpu/inverse/micro_kernels.h"
#include "base/arithmetic.h"
#include "base/memory.h"
#include "base/parallel.h"

namespace oarlock::cpu {

/// Scratch for matrices of one order. No result depends on the number of threads.
template <class Real>
class BlockedMatrix {
 public:
  BlockedMatrix(int n, int parts, const InverseKernels<Real>& kernels, int threads)
      : kernels_(kernels),
        n_(n),
        parts_(parts),
        threads_(threads),
        width_(round_up(n, kColumnsPerStep)),
        height_(round_up(width_, is_blocked() ? kLine : kernels.lanes)),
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
        zeros_(column(width_)),
        spare_(zeros_ + stride_ * parts),
        squares_(spare_ + stride_ * parts) {
    std::fill(zeros_, spare_, Real{0});
    std::iota(matrix_.pivots, matrix_.pivots + width_, 0);
  }

  BlockedMatrix(const BlockedMatrix&) = delete;
  BlockedMatrix& operator=(const BlockedMatrix&) = delete;

  /// Of the rows that were last loaded or stored, with a few counted twice.
  [[nodiscard]] Real sum_of_squares() const {
    Real sum = 0;
    for (int first = 0; first < n_; first += kernels_.lanes) {
      sum += squares_[first];
    }
    return sum;
  }

 protected:
  static constexpr int kLine = kCacheLineBytes / sizeof(Real);
  // All three count planes. A panel, the depth of the large products, is halved down to leaves.
  static constexpr int kPanelPlanes = 128;
  static constexpr int kLeafPlanes = 16;
  // A product takes this many at a time, whose factors stay in the first cache.
  static constexpr int kChunkPlanes = 48;
  static constexpr int64_t kFactorStride = kPanelPlanes + 16;

  /// Of rows, columns or steps.
  struct Span {
    [[nodiscard]] int size() const { return end - first; }

    int first;
    int end;
  };

  /// Which entries move between rows and columns. Whole vectors do, so a few more come along.
  enum class Entries : uint8_t { kAll, kLower };

  [[nodiscard]] bool is_blocked() const { return n_ > kernels_.most_in_columns; }
  [[nodiscard]] int chunk() const { return kChunkPlanes / parts_; }
  [[nodiscard]] Real* column(int number) const {
    return matrix_.planes + stride_ * number * parts_;
  }

  /// Strides count reals. A row must be at least a vector long.
  void load_rows(const Real* rows, int64_t stride, Entries entries = Entries::kAll) {
    for_each_row_group(height_, [&](int first) {
      std::array<const Real*, kMostLanes> group;
      for (int lane = 0; lane < kernels_.lanes; ++lane) {
        group[lane] = first + lane < n_ ? rows + (first + lane) * stride : zeros_;
      }
      squares_[first] = kernels_.load_rows(part_at(first, entries), first, group.data());
    });
    std::fill(column(n_), zeros_, Real{0});
  }

  /// Row r goes to row order[r], and its column c comes from column order[c].
  void store_rows(Real* rows, int64_t stride, const int32_t* order,
                  Entries entries = Entries::kAll) {
    for_each_row_group(n_, [&](int first) {
      const ColumnMatrix<Real> own = part_at(first, entries);
      std::array<Real*, kMostLanes> group;
      for (int lane = 0; lane < kernels_.lanes; ++lane) {
        group[lane] = first + lane < n_ ? rows + order[first + lane] * stride : spare_;
        std::fill(group[lane] + own.n * parts_, group[lane] + n_ * parts_, Real{0});
      }
      squares_[first] = kernels_.store_rows(own, first, order, group.data());
    });
  }

  /// For each panel, eliminate(panel, factors), and then apply(panel, columns, factors) for the
  /// later columns, or for all the others. One thread runs ahead to the next panel meanwhile.
  template <class Eliminate, class Apply>
  [[nodiscard]] bool run_panels(int size, bool goes_back, const Eliminate& eliminate,
                                const Apply& apply) const {
    bool worked = true;
    for (Span done{0, 0}; worked && done.first < width_;) {
      const Span next{done.end, std::min(done.end + size, width_)};
      const int after = done.end == 0 ? 0 : ceil_div(width_ - next.end, chunk());
      const int before = goes_back ? ceil_div(done.first, chunk()) : 0;
      parallel_workers(1 + after + before, threads_, [&](TaskQueue& queue) {
        const Buffer<Real> factors(kChunkPlanes, kFactorStride);
        while (queue.take(kChunksInARow)) {
          const int number = static_cast<int>(queue.task()) - 1;
          if (number < 0) {
            if (done.size() > 0) apply(done, next, factors.data());
            worked = eliminate(next, factors.data());
            continue;
          }
          const bool is_after = number < after;
          const int first = is_after ? next.end + number * chunk() : (number - after) * chunk();
          apply(done, Span{first, std::min(first + chunk(), is_after ? width_ : done.first)},
                factors.data());
        }
      });
      done = next;
    }
    return worked;
  }

  /// Adds the columns of `steps`, times factor_of(target's planes, step, part), to some rows of the
  /// `count` columns at `targets`. The rows are whole cache lines.
  template <class FactorOf>
  void add_products(Span steps, Span rows, Real* targets, int count, Real* factors,
                    const FactorOf& factor_of) const {
    constexpr int64_t kBytes = sizeof(Real);
    const Multiplier& multiplier = kernels_.products->template of<Real>().multiply;
    steps.end = std::min(steps.end, n_);
    if (steps.size() <= 0 || rows.size() <= 0) return;
    Tile tile{};
    tile.x_stride = kFactorStride * kBytes;
    tile.line_stride = tile.totals_stride = tile.ahead_step = stride_ * kBytes;
    tile.panel_stride = kCacheLineBytes;
    tile.lines = int64_t{steps.size()} * parts_;
    for (; count > 0; count -= chunk(), targets += stride_ * kChunkPlanes) {
      const int planes = std::min(chunk(), count) * parts_;
      for (int plane = 0; plane < planes; plane += parts_) {
        take_factors(steps, targets + stride_ * plane, factors + kFactorStride * plane, factor_of);
      }
      for (int row = rows.first; row < rows.end; row += multiplier.panels * kLine) {
        tile.panels = std::min(multiplier.panels, (rows.end - row) / kLine);
        tile.w = reinterpret_cast<const std::byte*>(column(steps.first) + row);
        for (int plane = 0; plane < planes; plane += multiplier.rows) {
          // The first tile fetches the next strip from afar, and the rest keep ahead of themselves.
          tile.ahead =
              tile.w + (plane == 0 ? tile.panels * kCacheLineBytes : kNearLines * tile.line_stride);
          tile.x = reinterpret_cast<const std::byte*>(factors + plane * kFactorStride);
          tile.totals = reinterpret_cast<std::byte*>(targets + stride_ * plane + row);
          multiplier.by_rows[std::min(multiplier.rows, planes - plane) - 1](tile);
        }
      }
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

 private:
  static constexpr int kMostLanes = 16;
  static constexpr int64_t kChunksInARow = 4;

  [[nodiscard]] ColumnMatrix<Real> part_at(int first, Entries entries) const {
    ColumnMatrix<Real> part = matrix_;
    if (entries == Entries::kLower) part.n = std::min(n_, first + kernels_.lanes);
    return part;
  }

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

  /// A complex factor becomes the real 2 x 2 matrix that multiplies like it, so the real product
  /// serves at its full rate.
  template <class FactorOf>
  void take_factors(Span steps, Real* target, Real* to, const FactorOf& factor_of) const {
    if (parts_ == 1) {
      for (int step = steps.first; step < steps.end; ++step) {
        *to++ = factor_of(target, step, 0);
      }
      return;
    }
    for (int step = steps.first; step < steps.end; ++step, to += 2) {
      const Real imaginary = factor_of(target, step, 1);
      to[0] = to[kFactorStride + 1] = factor_of(target, step, 0);
      to[1] = -imaginary;
      to[kFactorStride] = imaginary;
    }
  }
};

}  // namespace oarlock::cpu
