// The gradient for small matrices, one to a lane.
#pragma once

#include "backends/cpu/inverse/lanes.h"

OARLOCK_BEGIN_TARGET

template <class N>
OARLOCK_NOINLINE void multiply_lanes(const typename N::Real* a, const typename N::Real* b, int n,
                                     bool negate, typename N::Real* to) {
  const int64_t stride = n * kEntry<N>;
  for_each_tile<kSweepColumns<N>>(n, [&]<int kCount>(int first, Constant<kCount>) {
    for (int row = 0; row < n; ++row) {
      N sums[kCount]{};
      for (int k = 0; k < n; ++k) {
        const N factor = N::read(a + row * stride + k * kEntry<N>);
        OARLOCK_UNROLL
        for (int column = 0; column < kCount; ++column) {
          sums[column].add_product(factor, N::read(b + k * stride + (first + column) * kEntry<N>));
        }
      }
      OARLOCK_UNROLL
      for (int column = 0; column < kCount; ++column) {
        const N sum = negate ? -sums[column] : sums[column];
        sum.write(to + row * stride + (first + column) * kEntry<N>);
      }
    }
  });
}

template <class N>
void differentiate_lanes(const LaneJob<typename N::Real>& job) {
  using Real = typename N::Real;
  const int n = job.n;
  const int count = n * n * N::kParts;
  const int64_t group_reals = int64_t{count} * kLanes<Real>;
  Real* const adjoint = job.scratch;
  Real* const outer = adjoint + group_reals;
  Real* const inner = outer + group_reals;
  for (int64_t first = 0; first < job.groups * group_reals; first += group_reals) {
    load_any_group(job.from + first, count, inner);
    for (int row = 0; row < n; ++row) {
      for (int column = 0; column < n; ++column) {
        const N entry = N::read(inner + (column * n + row) * kEntry<N>);
        entry.conjugate().write(adjoint + (row * n + column) * kEntry<N>);
      }
    }
    load_any_group(job.grad + first, count, outer);
    multiply_lanes<N>(outer, adjoint, n, /*negate=*/true, inner);
    multiply_lanes<N>(adjoint, inner, n, /*negate=*/false, outer);
    store_any_group(outer, count, job.to + first);
  }
}

OARLOCK_END_TARGET
