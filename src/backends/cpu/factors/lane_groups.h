// Running a factorization over groups of small matrices, with an order that the compiler may know.
#pragma once

#include "backends/cpu/factors/micro_kernels.h"
#include "backends/cpu/inverse/lane_moves.h"
#include "backends/cpu/inverse/lane_steps.h"

OARLOCK_BEGIN_TARGET

template <class Real>
OARLOCK_INLINE Vec<Real> splat_doubt(factors::Doubt doubt) {
  return splat(static_cast<Real>(static_cast<int>(doubt)));
}

/// Calls visit(k) for each k below n, which is kOrder unless that is 0.
template <int kOrder, class Visit>
OARLOCK_INLINE void for_each_step(int n, const Visit& visit) {
  if constexpr (kOrder != 0) {
    OARLOCK_UNROLL
    for (int k = 0; k < kOrder; ++k) {
      visit(k);
    }
  } else {
    for (int k = 0; k < n; ++k) {
      visit(k);
    }
  }
}

/// move_group, where a kCount of 0 stands for any count.
template <int kCount, bool kLoads, class Real>
OARLOCK_INLINE Vec<Real> move_entries(const Real* from, int count, Real* to) {
  if constexpr (kCount != 0) {
    return move_group<kCount, kLoads>(from, to);
  } else {
    return kLoads ? load_any_group(from, count, to) : store_any_group(from, count, to);
  }
}

/// Runs a method on each group. Returns whether no matrix is in doubt.
template <class Method, class Real>
OARLOCK_NOINLINE bool factor_groups(const FactorJob<Real>& job) {
  Method method(job);
  Vec<Real> any{};
  for (int64_t group = 0; group < job.groups; ++group) {
    const Vec<Real> doubts = method.run(group);
    store(job.rconds + group * kLanes<Real>, doubts);
    any += doubts;
  }
  return !any_nonzero(any);
}

/// Up to this order, each has code of its own.
template <class N>
inline constexpr int kMostFixedOrder = kFusesMultiplyAdd&& N::kParts == 1 ? 6 : 0;

template <template <class, int> class Method, class N, int kOrder = kMostFixedOrder<N>>
bool factor_lanes(const FactorJob<typename N::Real>& job) {
  if constexpr (kOrder > 0) {
    if (job.n != kOrder || job.columns > 1) return factor_lanes<Method, N, kOrder - 1>(job);
  }
  return factor_groups<Method<N, kOrder>>(job);
}

OARLOCK_END_TARGET
