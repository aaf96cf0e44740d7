// The second look at a matrix whose factorization is in doubt.
#pragma once

#include <optional>
#include <vector>

#include "backends/cpu/factors/blocked_lu.h"
#include "backends/cpu/inverse/second_look.h"
#include "ops/factors/systems.h"

namespace oarlock::cpu {

/// Scratch for matrices of one order. Each method mends the results, and returns the step of a
/// failure that is still to be recorded, or 0.
class FactorReview {
 public:
  using Doubt = factors::Doubt;

  FactorReview(int n, int parts, const FactorKernels<double>& kernels, int threads)
      : kernels_(kernels),
        team_{threads},
        n_(n),
        parts_(parts),
        lines_(n),
        singularity_(n, *kernels.shared, team_) {}

  int review_lu(const factors::System& system, Doubt doubt, const factors::Determinants& to,
                int64_t index) {
    const int step = singularity_.find(system.a, lines_.data());
    if (step != 0 || doubt != Doubt::kArithmetic) return step;
    std::optional<factors::Determinant> found = solve_in_double(system, /*shakes=*/false);
    if (!found && n_ > kMostSoonWide) found = solve_in_double(system, /*shakes=*/true);
    to.record(index, found ? *found : factors::solve_wide(team_, system, lines_.data(), wides()));
    return 0;
  }

  int review_cholesky(const factors::System& system, Doubt doubt, int failed_step) {
    if (!whole_) whole_.emplace(n_, int64_t{n_} * parts_);
    const factors::Matrix whole{whole_->data(), int64_t{n_} * parts_, n_, parts_, true};
    factors::fill_hermitian(team_, system.a, whole);
    const int step = singularity_.find(whole, lines_.data());
    if (step == second_look::kNotFinite) return step;
    if (doubt == Doubt::kArithmetic) {
      failed_step = factors::factor_plainly(team_, whole, system.x, wides());
    }
    return factors::earlier_step(step, failed_step);
  }

 private:
  // Up to this order, wide numbers take a matrix that doubles have failed on once.
  static constexpr int kMostSoonWide = 32;

  factors::Wide* wides() {
    if (!wides_) wides_.emplace(second_look::count_wides(n_, parts_));
    return wides_->data();
  }

  /// With the matrix and each side scaled by a power of two. A zero pivot or a large one is a rare
  /// accident. To avoid it, `shakes` takes the columns in reverse, and moves each entry by a
  /// rounding error.
  std::optional<factors::Determinant> solve_in_double(const factors::System& system, bool shakes) {
    using second_look::shifted;
    BlockedLu<double>& lu = lu_ ? *lu_ : lu_.emplace(n_, parts_, kernels_, team_.threads);
    const int shift = second_look::survey_of(team_, system.a, lines_.data()).most_binade -
                      second_look::kExponentBias;
    const auto turned = [&](int column) { return shakes ? n_ - 1 - column : column; };
    lu.load_each([&](int row, int plane) {
      const double value =
          shifted(system.a.get(row, turned(plane / parts_), plane % parts_), -shift);
      return shakes ? shaken(value, int64_t{row} * n_ + plane) : value;
    });
    if (!lu.factor()) return std::nullopt;
    const auto column_of = [&](int64_t plane) { return static_cast<int>(plane / parts_); };
    const auto part_of = [&](int64_t plane) { return static_cast<int>(plane % parts_); };
    std::vector<int> shifts(system.columns, second_look::kNoExponent);
    for (int row = 0; row < n_; ++row) {
      for (int column = 0; column < system.columns; ++column) {
        shifts[column] =
            std::max(shifts[column], second_look::exponent_of(system.b.size(row, column)));
      }
    }
    lu.solve(
        system.columns,
        [&](int row, int64_t plane) {
          return shifted(system.b.get(row, column_of(plane), part_of(plane)),
                         -shifts[column_of(plane)]);
        },
        [&](int row, int64_t plane, double value) {
          system.x.set(turned(row), column_of(plane), part_of(plane),
                       shifted(value, shifts[column_of(plane)] - shift));
        });
    factors::Determinant found = lu.determinant();
    found.multiply(shakes && n_ / 2 % 2 == 1 ? -1 : 1, 0);
    found.exponent += int64_t{shift} * n_;
    return found;
  }

  const FactorKernels<double>& kernels_;
  second_look::PoolTeam team_;
  int n_;
  int parts_;
  Buffer<factors::Line> lines_;
  SingularityTest singularity_;
  std::optional<BlockedLu<double>> lu_;
  std::optional<Buffer<double>> whole_;
  std::optional<Buffer<factors::Wide>> wides_;
};

}  // namespace oarlock::cpu
