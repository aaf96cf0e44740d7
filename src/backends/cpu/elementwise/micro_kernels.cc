// Compiled once for each instruction set.
#include "backends/cpu/adding.h"
#include "backends/cpu/elementwise/arithmetic.h"
#include "backends/cpu/elementwise/kernels.h"
#include "backends/cpu/elementwise/merging.h"

OARLOCK_BEGIN_TARGET
namespace {

using enum Operation;

elementwise::Combine choose_combine(Operation operation, DType dtype) {
  return visit_arithmetic(dtype, [=]<class T>(T) -> elementwise::Combine {
    if (operation == kAdd) return combine<kAdd, T>;
    if (operation == kSubtract) return combine<kSubtract, T>;
    if (operation == kMultiply) return combine<kMultiply, T>;
    if (operation == kFirst) return combine<kFirst, T>;
    return combine<(std::is_integral_v<T> ? kEither : kDivide), T>;
  });
}

elementwise::Unite choose_unite(Operation operation, DType dtype) {
  return visit_arithmetic(dtype, [=]<class T>(T) -> elementwise::Unite {
    if (operation == kAdd) return unite<kAdd, T>;
    if (operation == kSubtract) return unite<kSubtract, T>;
    if constexpr (std::is_integral_v<T>) {
      if (operation == kEither) return unite<kEither, T>;
    }
    return unite<kFirst, T>;
  });
}

bool stretch_is_orderly(const sparse::Compressed& pattern, const sparse::Cut& from,
                        const sparse::Cut& to) {
  return sparse::is_orderly(pattern, from, to);
}

// Most short rows end within one round of stores, so that the loop's exit is predictable.
template <class T>
void spread_items(const T* from, const int32_t* ends, int rows, T* to) {
  using Real = CarrierOf<T>;
  constexpr int kRound = 16;
  constexpr int kReals = kRound * kPartsOf<T>;
  int64_t start = 0;
  for (int row = 0; row < rows; ++row) {
    const Vec<Real> copies = repeated(from + row);
    const int64_t end = ends[row];
    do {
      OARLOCK_UNROLL
      for (int lane = 0; lane < kReals; lane += kLanes<Real>) {
        store(reinterpret_cast<Real*>(to + start) + lane, copies);
      }
      start += kRound;
    } while (start < end);
    start = end;
  }
}

void spread_any(const void* from, DType dtype, const int32_t* ends, int rows, void* to) {
  using Pair = std::complex<double>;
  if (dtype.bytes() == 4) {
    spread_items(static_cast<const float*>(from), ends, rows, static_cast<float*>(to));
  } else if (dtype.bytes() == 8) {
    spread_items(static_cast<const double*>(from), ends, rows, static_cast<double*>(to));
  } else {
    spread_items(static_cast<const Pair*>(from), ends, rows, static_cast<Pair*>(to));
  }
}

}  // namespace
OARLOCK_END_TARGET

namespace oarlock::cpu::OARLOCK_TARGET {

const elementwise::ElementwiseKernels& elementwise_kernels() {
  static constexpr elementwise::ElementwiseKernels kTable{.combine = choose_combine,
                                                          .unite = choose_unite,
                                                          .is_orderly = stretch_is_orderly,
                                                          .spread = spread_any,
                                                          .merge = merge_keys,
                                                          .count_twins = count_twins,
                                                          .find_matches = find_matches,
                                                          .count_below = count_below};
  return kTable;
}

void add_elementwise_kernels(Backend& backend) {
  const auto forward = [](Call& call) { run_forward(call, elementwise_kernels()); };
  const auto backward = [](Call& call) { run_backward(call, elementwise_kernels()); };
  for (const auto& [name, backward_name] : oarlock::elementwise::kNames) {
    for (const DType dtype : {kFloat32, kFloat64, kComplex64, kComplex128, kInt32, kInt64}) {
      if (dtype.is_integer() && std::string_view(name) == "divide") continue;
      add_kernel(backend, name, dtype, forward);
      if (!dtype.is_integer())
        add_kernel(backend, backward_name, dtype, backward, {"da=None", "db=None"});
    }
  }
  for (const DType dtype : {kFloat32, kFloat64, kComplex64, kComplex128, kInt64}) {
    add_kernel(backend, "sum", dtype, [](Call& call) { run_sum(call, elementwise_kernels()); });
    if (dtype.is_integer()) continue;
    add_kernel(backend, "sum_backward", dtype,
               [](Call& call) { run_sum_backward(call, elementwise_kernels()); });
  }
}

}  // namespace oarlock::cpu::OARLOCK_TARGET
