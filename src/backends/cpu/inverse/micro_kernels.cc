// The table of micro-kernels, and the orders at which one gives way to the next.
#include "backends/cpu/adding.h"
#include "backends/cpu/inverse/columns.h"
#include "backends/cpu/inverse/driver.h"
#include "backends/cpu/inverse/lane_products.h"
#include "backends/cpu/inverse/lanes.h"
#include "backends/cpu/inverse/residues.h"
#include "backends/cpu/linear/kernels.h"

namespace oarlock::cpu::OARLOCK_TARGET {

// These are where the times cross with AVX-512 and AVX2. Narrower vectors follow the trend.
constexpr int most_in_lanes(int lanes) {
  return lanes >= 16 ? 22 : lanes == 8 ? 19 : lanes == 4 ? 14 : 9;
}

constexpr int most_in_columns(int lanes, int parts) {
  return std::max(8 * (lanes + 1) / (kRegisters >= 32 ? 1 : parts), 32);
}

template <class Real, int kParts>
const InverseKernels<Real>& inverse_kernels() {
  using N = Numbers<Real, kParts>;
  static const InverseKernels<Real> kernels{
      .lanes = kLanes<Real>,
      .most_in_lanes = most_in_lanes(kLanes<Real>),
      .most_in_lanes_backward = 28,
      .most_in_columns = most_in_columns(kLanes<Real>, kParts),
      .invert_lanes = invert_lanes<N>,
      .differentiate_lanes = differentiate_lanes<N>,
      .multiply_groups = multiply_groups<N>,
      .load_rows = load_rows<N>,
      .store_rows = store_rows<N>,
      .eliminate = eliminate<N>,
      .one_norm = one_norm<N>,
      .products = &micro_kernels(),
      .residues = {load_residues, reduce_residues, eliminate_residue_panel,
                   eliminate_last_residues},
      .in_double = inverse_kernels<double, kParts>};
  return kernels;
}

template const InverseKernels<float>& inverse_kernels<float, 1>();
template const InverseKernels<float>& inverse_kernels<float, 2>();
template const InverseKernels<double>& inverse_kernels<double, 1>();
template const InverseKernels<double>& inverse_kernels<double, 2>();

void add_inverse_kernels(Backend& backend) {
  const auto add = [&](const char* op, auto body) {
    add_kernels<float, double, std::complex<float>, std::complex<double>>(backend, op, body);
  };
  const auto forward = []<class T>(Call& call) {
    inverse_forward<T>(call, inverse_kernels<RealOf<T>, kPartsOf<T>>());
  };
  add("inverse", forward);
  add("inverse_ex", forward);
  add("inverse_backward", []<class T>(Call& call) {
    inverse_backward<T>(call, inverse_kernels<RealOf<T>, kPartsOf<T>>());
  });
}

}  // namespace oarlock::cpu::OARLOCK_TARGET
