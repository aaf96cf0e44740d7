// Inverting one matrix in columns, with the linear layer's products doing the bulk of a large one.
#pragma once

#include <cstdint>

#include "backends/cpu/inverse/micro_kernels.h"
#include "base/memory.h"

namespace oarlock::cpu {

/// Scratch for matrices of one order. No result depends on the number of threads.
template <class Real>
class BlockedInverse {
 public:
  BlockedInverse(int n, int parts, const InverseKernels<Real>& kernels, int threads);
  BlockedInverse(const BlockedInverse&) = delete;
  BlockedInverse& operator=(const BlockedInverse&) = delete;

  /// Strides count reals.
  void load(const Real* rows, int64_t stride);
  /// Returns whether every pivot was a normal number. If not, there is nothing to store.
  bool invert();
  void store(Real* rows, int64_t stride);

  /// Of the matrix once it is loaded, and of its inverse afterwards.
  [[nodiscard]] Real one_norm() const { return kernels_.one_norm(matrix_); }
  /// Of the rows that were last loaded or stored, with a few counted twice.
  [[nodiscard]] Real sum_of_squares() const;
  [[nodiscard]] Real largest_pivot() const { return largest_pivot_; }

 private:
  struct Columns {
    int first;
    int end;
  };

  [[nodiscard]] bool is_blocked() const { return n_ > kernels_.most_in_columns; }
  template <class Visit>
  void for_each_row_group(int rows, const Visit& visit) const;
  bool eliminate(Columns panel, Real* factors) const;
  bool advance(Columns done, Columns next) const;
  void apply(Columns steps, Columns targets, Real* factors) const;
  void take_factors(Columns steps, Columns targets, Real* factors) const;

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
