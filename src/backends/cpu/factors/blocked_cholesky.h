// Cholesky's method for one matrix that is too large for lanes.
#pragma once

#include <algorithm>
#include <cmath>

#include "backends/cpu/factors/blocked_factors.h"

namespace oarlock::cpu {

template <class Real>
class BlockedCholesky : public BlockedFactors<Real> {
  using Base = BlockedFactors<Real>;
  using Base::column, Base::own_, Base::matrix_, Base::n_, Base::parts_, Base::stride_;
  using typename Base::Entries, typename Base::Span;

 public:
  struct Outcome {
    factors::Doubt doubt;
    /// The step, from 1, whose pivot was not positive, or else 0.
    int failed_step;
  };

  using Base::Base;

  /// Unless a step fails, it writes the factor. Strides count reals.
  Outcome run(const Real* a, int64_t a_stride, Real* factor, int64_t factor_stride) {
    using enum factors::Doubt;
    using Trust = factors::Trust<Real>;
    // The products reach further above the diagonal, and must not meet what was left there.
    this->load_rows(a, a_stride, this->is_blocked() ? Entries::kAll : Entries::kLower);
    Real* const diagonal = matrix_.stamps;
    for (int k = 0; k < n_; ++k) {
      diagonal[k] = column(k)[k];
      if (diagonal[k] > 0 && diagonal[k] < Trust::kLeastPivot) return {kArithmetic, 0};
    }
    if (const int step = eliminate(); step != 0) return {kSingularity, step};
    this->store_rows(factor, factor_stride, matrix_.pivots, Entries::kLower);
    double determinant = 1;
    for (int k = 0; k < n_; ++k) {
      const Real share = column(k)[k] * column(k)[k] / diagonal[k];
      if (!(share > Trust::kLeastShare)) return {kSingularity, 0};
      determinant *= share;
    }
    const bool is_clear =
        determinant > Trust::kLeastDeterminant || probe(diagonal) < Trust::kMostProbeSquares;
    return {is_clear ? kNone : kSingularity, 0};
  }

 private:
  [[nodiscard]] int eliminate() const {
    if (!this->is_blocked()) return own_.factor_hermitian(matrix_, 0, this->width_);
    int step = 0;
    const auto of_leaf = [&](Span leaf) {
      step = own_.factor_hermitian(matrix_, leaf.first, leaf.end);
      return step == 0;
    };
    const auto apply = [&](Span steps, Span targets, Real* factors) {
      const auto factor_of = [&](const Real* target, int own, int part) {
        const Real entry = column(own)[part * stride_ + (target - column(0)) / (stride_ * parts_)];
        return part == 0 ? -entry : entry;
      };
      this->add_products(steps, {targets.first / Base::kLine * Base::kLine, this->height_},
                         column(targets.first), targets.size(), factors, factor_of);
    };
    return this->factor_panels(of_leaf, apply, [](Span, Span) {}) ? 0 : step;
  }

  /// The squares of the probes' solutions, for the matrix as it would be with a diagonal of ones.
  double probe(const Real* diagonal) {
    const int64_t next = stride_ * parts_;
    solutions_.assign(factors::kProbes * next, 0);
    for (int k = 0; k < n_; ++k) {
      for (int probe = 0; probe < factors::kProbes; ++probe) {
        solutions_[probe * next + k] =
            std::sqrt(diagonal[k]) * this->probes_[k * factors::kProbes + probe];
      }
    }
    own_.solve_probes(matrix_, solutions_.data());
    double squares = 0;
    for (int k = 0; k < n_; ++k) {
      double own = 0;
      for (int plane = 0; plane < factors::kProbes * parts_; ++plane) {
        own += second_look::squared(solutions_[plane * stride_ + k]);
      }
      squares += own * diagonal[k];
    }
    return squares;
  }

  std::vector<Real> solutions_;
};

}  // namespace oarlock::cpu
