// The inverse and its gradient, on any instruction set's micro-kernels.
#pragma once

#include <algorithm>
#include <numeric>

#include "backends/cpu/inverse/micro_kernels.h"
#include "base/parallel.h"
#include "ops/inverse/problem.h"

namespace oarlock::cpu {

template <class T>
using KernelsFor = InverseKernels<RealOf<T>>;

template <class T>
void inverse_forward(Call& call, const KernelsFor<T>& kernels);

template <class T>
void inverse_backward(Call& call, const KernelsFor<T>& kernels);

/// As factors::Methods::multiply.
template <class T>
void multiply_batch(const inversion::Matrices<const T>& left,
                    const inversion::Matrices<const T>& right, double sign,
                    const inversion::Matrices<T>& to, const KernelsFor<T>& kernels);

/// About how many cycles one product of two matrices takes, with the memory behind it.
template <class T>
double product_cycles(int64_t n, const KernelsFor<T>& kernels) {
  const auto reals = static_cast<double>(n * kPartsOf<T>);
  return reals * static_cast<double>(n) * (reals / kernels.lanes + 1);
}

inline constexpr int64_t kMatricesInARow = 16;

/// Threads go across the batch, unless it has too few matrices to share evenly, and large ones.
struct BatchThreads {
  BatchThreads(int64_t count, double cycles_each) {
    // Threads within a matrix meet after every panel, so each needs more work to be worth it.
    constexpr double kMeetings = 16;
    const int total = threads_for(static_cast<double>(count) * cycles_each);
    const int most_within = threads_for(cycles_each / kMeetings);
    across = static_cast<int>(std::min<int64_t>(total, count));
    if (count < int64_t{2} * total && most_within > 1) {
      across = static_cast<int>(std::gcd<int64_t>(total, count));
      across = static_cast<int>(std::min<int64_t>(std::max(across, total / most_within), count));
    }
    within = std::clamp(total / across, 1, most_within);
  }

  int across;
  int within;
};

}  // namespace oarlock::cpu
