// LU and Cholesky's method, on any instruction set's micro-kernels.
#pragma once

#include "backends/cpu/factors/micro_kernels.h"
#include "ops/factors/systems.h"

namespace oarlock::cpu {

template <class T>
struct FactorDriver {
  using Kernels = FactorKernels<RealOf<T>>;

  static void solve(const factors::Systems<T>& systems, const Kernels& kernels);
  static void cholesky(const factors::Systems<T>& systems, const Kernels& kernels);
};

}  // namespace oarlock::cpu
