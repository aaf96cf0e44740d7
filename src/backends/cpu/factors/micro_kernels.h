// What LU and Cholesky's method ask of an instruction set, beside the inverse's kernels.
#pragma once

#include <cstring>
#include <type_traits>

#include "backends/cpu/inverse/micro_kernels.h"
#include "ops/factors/determinants.h"
#include "ops/factors/trust.h"

namespace oarlock::cpu {

/// Past this many right-hand sides, even a small matrix goes by itself.
inline constexpr int kMostLaneColumns = 48;

/// As integers, of which some processors store twice as many in a cycle.
template <class Real>
void swap_reals(Real* one, Real* other) {
  std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t> words[2];
  std::memcpy(&words[0], one, sizeof(Real));
  std::memcpy(&words[1], other, sizeof(Real));
  std::memcpy(one, &words[1], sizeof(Real));
  std::memcpy(other, &words[0], sizeof(Real));
}

/// `rconds` gets each matrix's factors::Doubt, as a number.
template <class Real>
struct FactorJob : LaneJob<Real> {
  /// [n, kProbes].
  const Real* probes;
  /// For the job's own matrices, with room for whole groups.
  factors::Determinants determinants{};
};

/// Some columns, laid out as a ColumnMatrix's are. `count` is a multiple of kColumnsPerStep.
template <class Real>
struct Targets {
  Real* planes;
  int count;
};

/// Spans of steps start and end at multiples of kColumnsPerStep. LU keeps minus L below the
/// diagonal, and `pivots` has the row that each step swapped with its own.
template <class Real>
struct FactorKernels {
  const InverseKernels<Real>* shared;

  // Both return whether no matrix is in doubt.

  bool (*solve_lanes)(const FactorJob<Real>&);
  bool (*cholesky_lanes)(const FactorJob<Real>&);

  /// Takes the steps from `first` up to `end`, on those columns alone. Returns whether every pivot
  /// was a normal number. Unless it `keeps_order`, a swap leaves earlier blocks of L as they are.
  bool (*factor)(const ColumnMatrix<Real>&, int first, int end, bool keeps_order);
  /// Takes those steps on the rows up to `end_row`. It `swaps` if `factor` did not keep order.
  void (*solve_lower)(const ColumnMatrix<Real>&, int first, int end, int end_row, Targets<Real>,
                      bool swaps);
  /// Substitutes back through those rows, and changes none above them.
  void (*solve_upper)(const ColumnMatrix<Real>&, int first, int end, Targets<Real>);
  /// The size of U's largest entry.
  Real (*largest_upper)(const ColumnMatrix<Real>&);

  /// As `factor`, for Cholesky's. Returns the step, from 1, whose pivot was not positive, or else
  /// 0.
  int (*factor_hermitian)(const ColumnMatrix<Real>&, int first, int end);
  /// Solves L L^H z = p in place, for kProbes columns.
  void (*solve_probes)(const ColumnMatrix<Real>&, Real* planes);

  const FactorKernels<double>& (*in_double)();
};

}  // namespace oarlock::cpu
