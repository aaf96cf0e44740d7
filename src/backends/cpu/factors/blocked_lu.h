// LU with partial pivoting for one matrix of any order. A swap reaches no earlier panel of L.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>
#include <optional>
#include <vector>

#include "backends/cpu/factors/blocked_factors.h"

namespace oarlock::cpu {

template <class Real>
class BlockedLu : public BlockedFactors<Real> {
  using Base = BlockedFactors<Real>;
  using Base::column, Base::is_blocked, Base::kLeaf, Base::kPanel;
  using Base::own_, Base::matrix_, Base::n_, Base::parts_, Base::width_, Base::height_,
      Base::stride_;
  using typename Base::Span;

 public:
  using Base::Base;

  /// Strides count reals.
  void load(const Real* rows, int64_t stride) {
    if (n_ * parts_ < this->kernels_.lanes) {
      return load_each([&](int row, int64_t plane) { return rows[row * stride + plane]; });
    }
    this->load_rows(rows, stride);
    squares_ = this->sum_of_squares();
  }

  /// From get(row, plane), where a row's planes are its reals.
  template <class Get>
  void load_each(const Get& get) {
    std::fill(column(0), column(width_), Real{0});
    squares_ = 0;
    for (int plane = 0; plane < n_ * parts_; ++plane) {
      for (int row = 0; row < n_; ++row) {
        const Real value = matrix_.planes[plane * stride_ + row] = get(row, plane);
        squares_ += value * value;
      }
    }
  }

  /// Returns whether the arithmetic was sound. If not, there is nothing to solve with.
  bool factor() {
    if (!(is_blocked() ? factor_blocked() : own_.factor(matrix_, 0, width_, false))) return false;
    least_ = std::numeric_limits<Real>::max();
    largest_ = own_.largest_upper(matrix_);
    for (int k = 0; k < n_; ++k) {
      const Real size = std::abs(column(k)[k]) + std::abs(imaginary_pivot(k));
      least_ = std::min(least_, size);
    }
    return factors::Trust<Real>(n_).is_clean(squares_, least_, largest_);
  }

  [[nodiscard]] factors::Determinant determinant() const {
    factors::Determinant product;
    // A double holds the product of four floats, which leaves a shorter chain of products.
    const int group = parts_ == 1 && sizeof(Real) == sizeof(float) ? 4 : 1;
    for (int first = 0; first < n_; first += group) {
      double real = 1;
      int swaps = 0;
      for (int k = first; k < std::min(first + group, n_); ++k) {
        real *= column(k)[k];
        swaps += matrix_.pivots[k] != k ? 1 : 0;
      }
      const double sign = 1 - 2 * (swaps % 2);
      product.multiply(sign * real, sign * imaginary_pivot(first));
    }
    return product;
  }

  /// Solves for the right-hand sides get(row, plane), and calls set(row, plane, value).
  template <class Get, class Set>
  factors::Doubt solve(int64_t columns, const Get& get, const Set& set) {
    const int64_t all = factors::kProbes + columns;
    const int size = static_cast<int>(std::min<int64_t>(all, this->chunk()));
    Real probed = 0;
    std::atomic<bool> overflows = false;
    const auto solve_chunk = [&](int64_t number, const Room& room) {
      const int64_t first = number * size - factors::kProbes;
      const int count = static_cast<int>(std::min<int64_t>(size, columns - first));
      const Targets<Real> targets{room.planes.data(), round_up(count, kColumnsPerStep)};
      const int probes = number == 0 ? factors::kProbes : 0;
      const auto for_each_entry = [&](const auto& visit) {
        for (int plane = probes * parts_; plane < count * parts_; ++plane) {
          for (int row = 0; row < n_; ++row) {
            visit(row, first * parts_ + plane, targets.planes[plane * stride_ + row]);
          }
        }
      };
      Real* const solutions =
          std::copy_n(probe_planes_.data(), stride_ * probes * parts_, targets.planes);
      std::fill_n(solutions, stride_ * (targets.count - probes) * parts_, Real{0});
      for_each_entry([&](int row, int64_t plane, Real& entry) { entry = get(row, plane); });
      substitute(targets, room.factors.data());
      for_each_entry(set);
      if (!std::isfinite(squares_of(solutions, (count - probes) * parts_))) overflows = true;
      if (probes != 0) probed = squares_of(targets.planes, probes * parts_);
    };
    if (all == size) {
      solve_chunk(0, room_ ? *room_ : room_.emplace(*this, size));
    } else {
      parallel_workers(ceil_div(all, size), this->threads_, [&](TaskQueue& queue) {
        const Room room(*this, size);
        while (queue.take(1)) {
          solve_chunk(queue.task(), room);
        }
      });
    }
    using Trust = factors::Trust<Real>;
    const Real scale = std::max(squares_, largest_ * largest_);
    if (overflows) return factors::Doubt::kArithmetic;
    const bool is_regular = scale * probed < Trust(n_).most_product &&
                            least_ * least_ > scale * (Trust::kLeastShare * Trust::kLeastShare);
    return is_regular ? factors::Doubt::kNone : factors::Doubt::kSingularity;
  }

 private:
  /// For one chunk of right-hand sides.
  struct Room {
    Room(const BlockedLu& lu, int columns)
        : planes(round_up(columns, kColumnsPerStep) * lu.parts_, lu.stride_),
          factors(lu.is_blocked() ? Base::kChunkPlanes : 0, Base::kFactorStride) {}

    Buffer<Real> planes;
    Buffer<Real> factors;
  };

  [[nodiscard]] std::vector<Real> lay_out_probes() const {
    std::vector<Real> planes(stride_ * factors::kProbes * parts_);
    for (int probe = 0; probe < factors::kProbes; ++probe) {
      for (int row = 0; row < n_; ++row) {
        planes[stride_ * probe * parts_ + row] = this->probes_[row * factors::kProbes + probe];
      }
    }
    return planes;
  }

  [[nodiscard]] Real imaginary_pivot(int k) const {
    return parts_ == 2 ? column(k)[stride_ + k] : 0;
  }
  [[nodiscard]] Targets<Real> targets_of(Span span) const {
    return {column(span.first), span.size()};
  }

  [[nodiscard]] Real squares_of(const Real* planes, int count) const {
    std::array<Real, kColumnsPerStep> sums{};
    for (const Real* end = planes + count * stride_; planes < end; planes += stride_) {
      for (int row = 0; row < width_; row += kColumnsPerStep) {
        for (int own = 0; own < kColumnsPerStep; ++own) {
          sums[own] += planes[row + own] * planes[row + own];
        }
      }
    }
    return std::accumulate(sums.begin(), sums.end(), Real{0});
  }

  bool factor_blocked() const {
    return this->factor_panels(
        [&](Span leaf) { return own_.factor(matrix_, leaf.first, leaf.end, true); },
        [&](Span steps, Span targets, Real* factors) {
          apply(steps, targets_of(targets), factors);
        },
        [&](Span left, Span right) { swap_rows(right, targets_of(left)); });
  }

  void substitute(Targets<Real> targets, Real* factors) const {
    if (!is_blocked()) {
      own_.solve_lower(matrix_, 0, width_, height_, targets, /*swaps=*/true);
      return own_.solve_upper(matrix_, 0, width_, targets);
    }
    for (int first = 0; first < width_; first += kPanel) {
      apply({first, std::min(first + kPanel, width_)}, targets, factors);
    }
    for (int first = (width_ - 1) / kPanel * kPanel; first >= 0; first -= kPanel) {
      solve_upper({first, std::min(first + kPanel, width_)}, 0, targets, factors);
    }
  }

  void swap_rows(Span steps, Targets<Real> targets) const {
    const int32_t* const pivots = matrix_.pivots;
    // Several planes at a time share the loads of the pivots.
    for (int plane = 0; plane < targets.count * parts_; plane += kColumnsPerStep) {
      Real* const planes = targets.planes + plane * stride_;
      for (int k = steps.first; k < steps.end; ++k) {
        for (int own = 0; own < kColumnsPerStep; ++own) {
          std::swap(planes[own * stride_ + k], planes[own * stride_ + pivots[k]]);
        }
      }
    }
  }

  void apply(Span steps, Targets<Real> targets, Real* factors) const {
    swap_rows(steps, targets);
    solve_lower(steps, height_, targets, factors);
  }

  void add_products(Span steps, Span rows, Targets<Real> targets, Real sign, Real* factors) const {
    Base::add_products(steps, rows, targets.planes, targets.count, factors,
                       [sign, stride = stride_](const Real* target, int step, int part) {
                         return sign * target[part * stride + step];
                       });
  }

  /// Takes the steps on the rows up to `end_row`.
  void solve_lower(Span steps, int end_row, Targets<Real> targets, Real* factors) const {
    const int below = std::min(round_up(steps.end, kLeaf), height_);
    if (steps.size() <= kLeaf) {
      own_.solve_lower(matrix_, steps.first, steps.end, below, targets, /*swaps=*/false);
    } else {
      const Span left = Base::left_half(steps);
      solve_lower(left, below, targets, factors);
      solve_lower({left.end, steps.end}, below, targets, factors);
    }
    add_products(steps, {below, end_row}, targets, 1, factors);
  }

  /// Substitutes back through the steps' rows, and updates those from `first_row` on.
  void solve_upper(Span steps, int first_row, Targets<Real> targets, Real* factors) const {
    if (steps.size() <= kLeaf) {
      own_.solve_upper(matrix_, steps.first, steps.end, targets);
    } else {
      const Span left = Base::left_half(steps);
      solve_upper({left.end, steps.end}, steps.first, targets, factors);
      solve_upper(left, steps.first, targets, factors);
    }
    add_products(steps, {first_row, steps.first}, targets, -1, factors);
  }

  std::vector<Real> probe_planes_ = lay_out_probes();
  Real squares_ = 0;
  /// The sizes of the least pivot, and of U's largest entry.
  Real least_ = 0;
  Real largest_ = 0;
  std::optional<Room> room_;
};

}  // namespace oarlock::cpu
