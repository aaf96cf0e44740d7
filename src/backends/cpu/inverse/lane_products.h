// The gradients' products for small matrices, one to a lane.
#pragma once

#include "backends/cpu/inverse/lane_moves.h"
#include "backends/cpu/inverse/lane_steps.h"
#include "backends/cpu/inverse/micro_kernels.h"

OARLOCK_BEGIN_TARGET

/// `a` is n x depth, and b is depth x n.
template <class N>
OARLOCK_NOINLINE void multiply_lanes(const typename N::Real* a, const typename N::Real* b, int n,
                                     int depth, bool negate, typename N::Real* to) {
  const int64_t stride = n * kEntry<N>;
  for_each_tile<kSweepColumns<N>>(n, [&]<int kCount>(int first, Constant<kCount>) {
    for (int row = 0; row < n; ++row) {
      N sums[kCount]{};
      for (int k = 0; k < depth; ++k) {
        const N factor = N::read(a + (row * depth + k) * kEntry<N>);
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
void multiply_groups(const LaneJob<typename N::Real>& job, bool negate) {
  using Real = typename N::Real;
  const int count = job.n * job.columns * N::kParts;
  const int results = job.n * job.n * N::kParts;
  Real* const left = job.scratch;
  Real* const right = left + int64_t{count} * kLanes<Real>;
  Real* const product = right + int64_t{count} * kLanes<Real>;
  for (int64_t lane = 0; lane < job.groups * kLanes<Real>; lane += kLanes<Real>) {
    load_any_group(job.from + lane * count, count, left);
    load_any_group(job.other + lane * count, count, right);
    multiply_lanes<N>(left, right, job.n, job.columns, negate, product);
    store_any_group(product, results, job.to + lane * results);
  }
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
    load_any_group(job.other + first, count, outer);
    typename N::V sizes{};
    for (int64_t place = 0; place < group_reals; place += kLanes<Real>) {
      sizes += absolute(load(outer + place));
    }
    // A matrix whose gradient is zero counts as zeros, whatever it holds.
    for (int row = 0; row < n; ++row) {
      for (int column = 0; column < n; ++column) {
        const N entry = N::choose(sizes == 0, N{}, N::read(inner + (column * n + row) * kEntry<N>));
        entry.conjugate().write(adjoint + (row * n + column) * kEntry<N>);
      }
    }
    multiply_lanes<N>(outer, adjoint, n, n, /*negate=*/true, inner);
    multiply_lanes<N>(adjoint, inner, n, n, /*negate=*/false, outer);
    store_any_group(outer, count, job.to + first);
  }
}

OARLOCK_END_TARGET
