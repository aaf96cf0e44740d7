// ops/inverse/second_look/verdict.h on the tuned kernels, which leave few matrices to the wide
// numbers.
#pragma once

#include <algorithm>
#include <optional>

#include "backends/cpu/inverse/blocked.h"
#include "backends/cpu/inverse/singularity.h"
#include "backends/cpu/inverse/structure.h"
#include "ops/inverse/second_look/verdict.h"

namespace oarlock::cpu {

/// Moves a value by up to two of its last bits.
inline double shaken(double value, int64_t place) {
  const auto steps = static_cast<int>(second_look::scrambled(place + 1) % 5) - 2;
  return value + value * 0x1p-52 * steps;
}

/// Scratch for matrices of one order. No result depends on the number of threads.
class SecondLook {
 public:
  using Matrix = second_look::Matrix;

  SecondLook(int n, int parts, const InverseKernels<double>& kernels, int threads)
      : kernels_(kernels),
        team_{threads},
        n_(n),
        parts_(parts),
        lines_(n),
        singularity_(n, kernels, team_) {}

  second_look::Verdict run(const Matrix& a, const Matrix& y) {
    const int step = singularity_.find(a, lines_.data());
    return second_look::look_again(team_, a, y, lines_.data(), step, [&] { invert(a, y); });
  }

 private:
  using Line = second_look::Line;

  // Up to this order, wide numbers are quick enough to take whatever doubles leave in doubt.
  static constexpr int kMostAlwaysWide = 4;
  // Up to this one, they take a matrix that doubles have failed on once.
  static constexpr int kMostSoonWide = 32;
  // Past this condition number, a double has fewer right bits than a float holds.
  static constexpr double kMostExactCondition = 0x1p26;

  /// With scales further apart, what a double loses may be the largest entry once it is scaled
  /// back. That is a rounding error, or where wide numbers are dear, an underflow.
  static int most_range_of_scales(int n) { return n <= 8 ? 48 : 900; }

  /// What only a regular matrix needs.
  struct InDouble {
    InDouble(int n, int parts, const InverseKernels<double>& kernels, int threads)
        : order(std::max(n, kernels.lanes / parts)),
          scaled(order, int64_t{order} * parts),
          inverse(order, parts, kernels, threads),
          structure(n) {
      if (order == n) return;
      for (int place = 0; place < order * order * parts; ++place) {
        scaled[place] = place % ((order + 1) * parts) == 0 ? 1 : 0;
      }
    }

    /// The identity pads the matrix to a whole vector, and is its own inverse.
    int order;
    Buffer<double> scaled;
    BlockedInverse<double> inverse;
    InverseStructure structure;
  };

  void invert(const Matrix& a, const Matrix& y) {
    second_look::find_scales(team_, a, lines_.data());
    if (n_ > kMostSoonWide) {
      if (invert_in_double(a, y, /*shakes=*/false)) return;
      if (invert_in_double(a, y, /*shakes=*/true)) return;
    } else if (range_of_scales() <= most_range_of_scales(n_) &&
               invert_in_double(a, y, /*shakes=*/false)) {
      return;
    }
    if (!wides_) wides_.emplace(second_look::count_wides(n_, parts_));
    second_look::invert_wide(team_, a, y, lines_.data(), wides_->data());
  }

  /// Scales the rows and columns, and runs the kernel for doubles. Returns whether that will do.
  /// A zero pivot or a large one is a rare accident. To avoid it, `shakes` takes the columns in
  /// reverse, and moves each entry by about a rounding error.
  bool invert_in_double(const Matrix& a, const Matrix& y, bool shakes) {
    InDouble& work =
        in_double_ ? *in_double_ : in_double_.emplace(n_, parts_, kernels_, team_.threads);
    const int64_t stride = int64_t{work.order} * parts_;
    const auto turned = [&](int column) { return shakes ? n_ - 1 - column : column; };
    const auto for_each_part = [&](const auto& visit) {
      team_.share(n_, [&](second_look::Share rows) {
        for (const int row : rows) {
          for (int part = 0; part < parts_; ++part) {
            for (int column = 0; column < n_; ++column) {
              visit(row, column, part);
            }
          }
        }
      });
    };
    const auto scaled = [&](double value, int row, int column) {
      return second_look::shifted(value,
                                  -lines_[row].row_exponent - lines_[column].column_exponent);
    };

    for_each_part([&](int row, int column, int part) {
      const int64_t place = row * stride + int64_t{turned(column)} * parts_ + part;
      const double value = scaled(a.get(row, column, part), row, column);
      work.scaled[place] = shakes ? shaken(value, place) : value;
    });
    work.inverse.load(work.scaled.data(), stride);
    const double norm = work.inverse.one_norm();
    if (!work.inverse.invert()) return false;
    const double most = n_ <= kMostAlwaysWide ? kMostExactCondition : second_look::kLargest;
    if (work.inverse.largest_pivot() > second_look::most_trusted_growth<double>(n_) * norm ||
        !(norm * work.inverse.one_norm() <= most)) {
      return false;
    }
    work.inverse.store(work.scaled.data(), stride);
    for_each_part([&](int row, int column, int part) {
      const double value = work.scaled[turned(row) * stride + int64_t{column} * parts_ + part];
      y.set(row, column, part, scaled(value, column, row));
    });
    // A rounding error where a zero belongs could be the largest entry of all, once scaled back.
    work.structure.clear_zeros(a, y);
    return true;
  }

  /// The binades between the least and the most that an entry is scaled by.
  [[nodiscard]] int range_of_scales() const {
    const auto range_of = [this](int Line::*exponent) {
      const auto [least, most] = std::minmax_element(
          &lines_[0], lines_.data() + n_,
          [=](const Line& one, const Line& other) { return one.*exponent < other.*exponent; });
      return (*most).*exponent - (*least).*exponent;
    };
    return range_of(&Line::row_exponent) + range_of(&Line::column_exponent);
  }

  const InverseKernels<double>& kernels_;
  second_look::PoolTeam team_;
  int n_;
  int parts_;
  Buffer<Line> lines_;
  SingularityTest singularity_;
  std::optional<InDouble> in_double_;
  std::optional<Buffer<second_look::Wide>> wides_;
};

}  // namespace oarlock::cpu
