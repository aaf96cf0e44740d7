// second_look::zero_pivot_step in vectors, with the linear layer's products doing the bulk of it.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>

#include "backends/cpu/inverse/micro_kernels.h"
#include "base/arithmetic.h"
#include "base/memory.h"
#include "ops/inverse/second_look/pool_team.h"

namespace oarlock::cpu {

/// Scratch for matrices of one order.
class SingularityTest {
 public:
  SingularityTest(int n, const InverseKernels<double>& kernels, second_look::PoolTeam team)
      : kernels_(kernels.residues),
        multiplier_(kernels.products->doubles.multiply),
        team_(team),
        n_(n),
        width_(round_up(n, kLineResidues)),
        stride_(skewed_stride<double>(width_)),
        entries_(n, stride_),
        factors_(n > kMostWithoutPanels ? n : 0, kResiduePanel),
        imaginary_(team.threads, width_) {}

  /// As second_look::find_singularity.
  [[nodiscard]] int find(const second_look::Matrix& a, second_look::Line* lines) const {
    const auto find_step = [&](int slot, const second_look::Survey& survey) {
      return zero_pivot_step(a, slot, survey);
    };
    return second_look::find_singularity(team_, a, lines, find_step);
  }

 private:
  [[nodiscard]] int zero_pivot_step(const second_look::Matrix& a, int slot,
                                    const second_look::Survey& survey) const {
    const Residues matrix{second_look::Field(remembered_prime(slot)), n_, width_, stride_,
                          entries_.data()};
    load(matrix, a, survey);
    int first = 0;
    for (; n_ - first > kMostWithoutPanels; first += kResiduePanel) {
      if (const int step = kernels_.eliminate_panel(matrix, first, factors_.data()); step != 0) {
        return step;
      }
      apply_panel(matrix, first);
    }
    return kernels_.eliminate_rest(matrix, first);
  }

  static constexpr int kLineResidues = kCacheLineBytes / sizeof(double);
  // Up to this many columns, panels do not pay for their pivots' inverses.
  static constexpr int kMostWithoutPanels = 64;
  // This many products may be added to a residue before it is reduced.
  static constexpr int kMostTerms = 256;

  /// Finding a prime takes longer than a small matrix does.
  static int remembered_prime(int slot) {
    static std::array<std::atomic<int>, size_t{second_look::kPrimes} * second_look::kSlotsOfTrial>
        primes;
    int prime = primes[slot].load(std::memory_order_relaxed);
    if (prime == 0) {
      prime = second_look::prime_in(slot);
      primes[slot].store(prime, std::memory_order_relaxed);
    }
    return prime;
  }

  void load(const Residues& matrix, const second_look::Matrix& a,
            const second_look::Survey& survey) const {
    const double unit = a.parts == 2 ? matrix.field.imaginary_unit() : 0;
    team_.share(team_.threads, [&](second_look::Share own) {
      const int thread = *own;
      double* const imaginary = a.parts == 2 ? &imaginary_[int64_t{thread} * width_] : nullptr;
      for (int row = thread; row < n_; row += team_.threads) {
        for (int part = 0; part < a.parts; ++part) {
          double* const to = part == 0 ? matrix.row(row) : imaginary;
          std::fill_n(to + width_ - kLineResidues, kLineResidues, 0.0);
          for (int column = 0; column < n_; ++column) {
            to[column] = a.get(row, column, part);
          }
        }
        kernels_.load(matrix, survey, row, matrix.row(row), imaginary, unit);
      }
    });
  }

  /// Takes the steps of a panel on the columns after it.
  void apply_panel(const Residues& matrix, int first) const {
    const int end = first + kResiduePanel;
    for (int row = first; row < end; ++row) {
      if (row > first) add_pivot_rows(matrix, first, row - first, row, 1);
      kernels_.reduce(matrix, row, end);
    }
    const bool reduces = end % kMostTerms == 0 || n_ - end <= kMostWithoutPanels;
    team_.share(ceil_div(n_ - end, multiplier_.rows), [&](second_look::Share tiles) {
      for (const int tile : tiles) {
        const int top = end + tile * multiplier_.rows;
        const int rows = std::min(multiplier_.rows, n_ - top);
        add_pivot_rows(matrix, first, kResiduePanel, top, rows);
        for (int row = top; reduces && row < top + rows; ++row) {
          kernels_.reduce(matrix, row, end);
        }
      }
    });
  }

  /// Takes the first `steps` of a panel on some rows.
  void add_pivot_rows(const Residues& matrix, int first, int steps, int row, int rows) const {
    constexpr int64_t kBytes = sizeof(double);
    const int end = first + kResiduePanel;
    Tile tile{};
    tile.x = reinterpret_cast<const std::byte*>(&factors_[int64_t{row} * kResiduePanel]);
    tile.x_stride = kResiduePanel * kBytes;
    tile.w = tile.ahead = reinterpret_cast<const std::byte*>(matrix.row(first) + end);
    tile.line_stride = tile.totals_stride = stride_ * kBytes;
    tile.panel_stride = kCacheLineBytes;
    tile.panels = (width_ - end) / kLineResidues;
    tile.lines = steps;
    tile.totals = reinterpret_cast<std::byte*>(matrix.row(row) + end);
    multiplier_.multiply(tile, rows);
  }

  const ResidueKernels& kernels_;
  const Multiplier& multiplier_;
  second_look::PoolTeam team_;
  int n_;
  int width_;
  int64_t stride_;
  Buffer<double> entries_;
  /// Each row's multipliers for the steps of a panel.
  Buffer<double> factors_;
  /// For each thread, a row's imaginary parts.
  Buffer<double> imaginary_;
};

}  // namespace oarlock::cpu
