// The table of the factorizations' micro-kernels.
#include "backends/cpu/adding.h"
#include "backends/cpu/factors/column_cholesky.h"
#include "backends/cpu/factors/column_lu.h"
#include "backends/cpu/factors/driver.h"
#include "backends/cpu/factors/lane_cholesky.h"
#include "backends/cpu/factors/lane_lu.h"
#include "backends/cpu/inverse/driver.h"

namespace oarlock::cpu::OARLOCK_TARGET {

// It is in inverse/micro_kernels.cc.
template <class Real, int kParts>
const InverseKernels<Real>& inverse_kernels();

namespace {

template <class Real, int kParts>
const FactorKernels<Real>& factor_kernels() {
  using N = Numbers<Real, kParts>;
  static const FactorKernels<Real> kernels{.shared = &inverse_kernels<Real, kParts>(),
                                           .solve_lanes = solve_lanes<N>,
                                           .cholesky_lanes = factor_lanes<LaneCholesky, N>,
                                           .factor = ColumnLu<N>::factor,
                                           .solve_lower = ColumnLu<N>::solve_lower,
                                           .solve_upper = ColumnLu<N>::solve_upper,
                                           .largest_upper = ColumnLu<N>::largest_upper,
                                           .factor_hermitian = ColumnCholesky<N>::factor,
                                           .solve_probes = ColumnCholesky<N>::solve_probes,
                                           .in_double = factor_kernels<double, kParts>};
  return kernels;
}

template <class T>
void run_factors(Call& call) {
  using Input = inversion::Matrices<const T>;
  static constexpr auto kKernels = factor_kernels<RealOf<T>, kPartsOf<T>>;
  factors::run<T>(
      call,
      {[](const factors::Systems<T>& all) { FactorDriver<T>::solve(all, kKernels()); },
       [](const factors::Systems<T>& all) { FactorDriver<T>::cholesky(all, kKernels()); },
       [](const Input& left, const Input& right, double sign, const inversion::Matrices<T>& to) {
         multiply_batch<T>(left, right, sign, to, *kKernels().shared);
       }});
}

}  // namespace

void add_factor_kernels(Backend& backend) {
  const auto add = [&](const char* op, Accepted accepts = {}) {
    add_kernels<float, double, std::complex<float>, std::complex<double>>(
        backend, op, []<class T>(Call& call) { run_factors<T>(call); }, accepts);
  };
  for (const char* op : {"solve", "solve_ex", "det", "det_backward", "slogdet", "slogdet_backward",
                         "cholesky", "cholesky_ex", "cholesky_backward"}) {
    add(op);
  }
  add("solve_backward", {"da=None"});
}

}  // namespace oarlock::cpu::OARLOCK_TARGET
