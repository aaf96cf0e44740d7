// Larger matrices are padded with the identity to whole strips. These copy a column in and out.
#pragma once

#include "backends/gpu/inverse/problem.h"
#include "backends/gpu/inverse/strip.h"

namespace oarlock::gpu::inversion {

OARLOCK_ANYWHERE int padded_order(int n) {
  return ceil_div(n, kStripWidth) * kStripWidth;
}

/// What several warps learn about one matrix. It starts as zeros.
template <class Real>
struct Findings {
  JointNorm<Real> a_norm;
  JointNorm<Real> y_norm;
  Real largest_pivot;
};

/// Copies kStripWidth rows from each of `tops`, with their loads under way together. Returns the
/// sum of their magnitudes.
template <class T, class Read, class Write>
OARLOCK_DEVICE RealOf<T> copy_column(Strided<int> tops, Read read, Write write) {
  RealOf<T> sum = 0;
  OARLOCK_ROLLED
  for (const int top : tops) {
    T entries[kStripWidth];
    OARLOCK_UNROLL
    for (int row = 0; row < kStripWidth; ++row) {
      entries[row] = read(top + row);
    }
    OARLOCK_UNROLL
    for (int row = 0; row < kStripWidth; ++row) {
      write(top + row, entries[row]);
      sum += magnitude(entries[row]);
    }
  }
  return sum;
}

/// A Padded has at(row, column), steps and pivots.
template <class T, class Padded>
OARLOCK_DEVICE RealOf<T> load_column(const Problem<T>& problem, int64_t index, int column,
                                     Strided<int> tops, const Padded& padded) {
  const int n = problem.n;
  const T* const a = problem.a + index * n * n;
  if (tops.next == 0) padded.steps[column] = kUnused;
  return copy_column<T>(
      tops, [&](int row) { return row < n && column < n ? a[int64_t{row} * n + column] : T{}; },
      [&](int row, T entry) {
        padded.at(row, column) = choose(row >= n && row == column, from_parts<T>(1, 0), entry);
      });
}

template <class T, class Padded>
OARLOCK_DEVICE RealOf<T> store_column(const Problem<T>& problem, int64_t index, int column,
                                      Strided<int> tops, const Padded& padded) {
  const int n = problem.n;
  T* const y = problem.y + index * n * n;
  const int source = padded.steps[column];
  return copy_column<T>(
      tops, [&](int row) { return choose(row < n, padded.at(padded.pivots[row], source), T{}); },
      [&](int row, T entry) {
        if (row < n) y[int64_t{row} * n + column] = entry;
      });
}

}  // namespace oarlock::gpu::inversion
