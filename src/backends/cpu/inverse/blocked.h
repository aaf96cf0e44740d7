// Inverting one matrix in columns, with steps in the form that columns.h describes.
#pragma once

#include <limits>
#include <utility>

#include "backends/cpu/inverse/blocked_matrix.h"

namespace oarlock::cpu {

template <class Real>
class BlockedInverse : public BlockedMatrix<Real> {
  using Base = BlockedMatrix<Real>;
  using Base::kernels_, Base::matrix_, Base::n_, Base::parts_, Base::width_, Base::height_;
  using typename Base::Span;

 public:
  using Base::Base;

  /// Strides count reals.
  void load(const Real* rows, int64_t stride) {
    this->load_rows(rows, stride);
    std::fill_n(matrix_.stamps, n_, std::numeric_limits<Real>::max());
    std::fill(matrix_.stamps + n_, matrix_.stamps + height_, Real{kPaddingStamp});
  }

  /// Returns whether every pivot was a normal number. If not, there is nothing to store.
  bool invert() {
    this->largest_pivot_ = 0;
    if (!this->is_blocked()) return kernels_.eliminate(matrix_, 0, width_);
    const int panels = ceil_div(width_ * parts_, Base::kPanelPlanes);
    return this->run_panels(
        round_up(ceil_div(width_, panels), kColumnsPerStep), /*goes_back=*/true,
        [this](Span panel, Real* factors) { return eliminate(panel, factors); },
        [this](Span steps, Span targets, Real* factors) { apply(steps, targets, factors); });
  }

  void store(Real* rows, int64_t stride) {
    // The row that was step k's pivot is the inverse's row k, and column k is that row's column.
    int32_t* const steps = matrix_.pivots + width_;
    for (int step = 0; step < n_; ++step) {
      steps[matrix_.pivots[step]] = step;
    }
    this->store_rows(rows, stride, steps);
  }

  /// Of the matrix once it is loaded, and of its inverse afterwards.
  [[nodiscard]] Real one_norm() const { return kernels_.one_norm(matrix_); }

  [[nodiscard]] Real largest_pivot() const { return this->largest_pivot_; }

 private:
  // Between an unused row's stamp and that of step 0.
  static constexpr double kPaddingStamp = -0.5;

  bool eliminate(Span panel, Real* factors) const {
    if (panel.size() * parts_ <= Base::kLeafPlanes) {
      return kernels_.eliminate(matrix_, panel.first, panel.end);
    }
    const Span left{panel.first, panel.first + round_up(panel.size() / 2, kColumnsPerStep)};
    const Span right{left.end, panel.end};
    if (!eliminate(left, factors)) return false;
    apply(left, right, factors);
    if (!eliminate(right, factors)) return false;
    apply(right, left, factors);
    return true;
  }

  /// The factors are the pivot rows' entries, which move out of the targets.
  void apply(Span steps, Span targets, Real* factors) const {
    const auto take = [pivots = matrix_.pivots, stride = matrix_.stride](Real* target, int step,
                                                                         int part) {
      return std::exchange(target[part * stride + pivots[step]], 0);
    };
    this->add_products(steps, {0, height_}, this->column(targets.first),
                       std::min(targets.end, n_) - targets.first, factors, take);
  }
};

}  // namespace oarlock::cpu
