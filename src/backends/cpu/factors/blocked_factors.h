// What LU and Cholesky's method share, for one matrix of any order.
#pragma once

#include <vector>

#include "backends/cpu/factors/micro_kernels.h"
#include "backends/cpu/inverse/blocked_matrix.h"

namespace oarlock::cpu {

/// [n, kProbes], from 1 to 2 in magnitude.
template <class Real>
std::vector<Real> make_probes(int n) {
  std::vector<Real> probes(int64_t{n} * factors::kProbes);
  for (int64_t place = 0; place < std::ssize(probes); ++place) {
    const uint64_t bits = second_look::scrambled(place + 1);
    const double size = 1 + static_cast<double>(bits >> 40) * 0x1p-24;
    probes[place] = static_cast<Real>(bits % 2 == 0 ? size : -size);
  }
  return probes;
}

template <class Real>
class BlockedFactors : public BlockedMatrix<Real> {
  using Base = BlockedMatrix<Real>;

 public:
  BlockedFactors(int n, int parts, const FactorKernels<Real>& kernels, int threads)
      : Base(n, parts, *kernels.shared, threads), own_(kernels), probes_(make_probes<Real>(n)) {}

  /// The dense matrix that will be factored after the next, or null.
  void expect(const Real* matrix) { this->matrix_.ahead = this->is_blocked() ? nullptr : matrix; }

 protected:
  using typename Base::Span;

  // Panels are halved down to this many columns, so that their rows are whole cache lines.
  static constexpr int kLeaf = 16;
  static constexpr int kPanel = 64;

  static Span left_half(Span panel) {
    return {panel.first, panel.first + round_up(panel.size() / 2, kLeaf)};
  }

  /// Factors panel after panel. eliminate(leaf) and apply(steps, targets, factors) are as in
  /// run_panels, and finish(left, right) follows the two halves of a panel.
  template <class Eliminate, class Apply, class Finish>
  [[nodiscard]] bool factor_panels(const Eliminate& eliminate, const Apply& apply,
                                   const Finish& finish) const {
    const auto halve = [&](const auto& self, Span panel, Real* factors) -> bool {
      if (panel.size() <= kLeaf) return eliminate(panel);
      const Span left = left_half(panel);
      const Span right{left.end, panel.end};
      if (!self(self, left, factors)) return false;
      apply(left, right, factors);
      if (!self(self, right, factors)) return false;
      finish(left, right);
      return true;
    };
    const auto whole = [&](Span panel, Real* factors) { return halve(halve, panel, factors); };
    return this->run_panels(kPanel, /*goes_back=*/false, whole, apply);
  }

  const FactorKernels<Real>& own_;
  std::vector<Real> probes_;
};

}  // namespace oarlock::cpu
