// Arithmetic on single elements, with the CPU's roundings.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/gpu/any_type.h"
#include "backends/gpu/packs.h"

namespace oarlock::gpu::elementwise {

/// The last three are steps of gradients.
enum class Operation {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMultiplyByConjugate,
  kDivideByConjugate,
  kSecond
};

/// Calls `visit` with the type that computes in `dtype`. Integers are unsigned, so that they wrap.
template <class Visit>
void visit_type(DType dtype, const Visit& visit) {
  if (dtype == kFloat32) return visit(float{});
  if (dtype == kFloat64) return visit(double{});
  if (dtype == kComplex64) return visit(Complex<float>{});
  if (dtype == kComplex128) return visit(Complex<double>{});
  dtype.bits == 32 ? visit(uint32_t{}) : visit(uint64_t{});
}

/// Smith's method, which squares nothing and so overflows no sooner than the answer.
template <class T>
OARLOCK_DEVICE Complex<T> operator/(Complex<T> x, Complex<T> y) {
  const bool mostly_real = larger(y.re, -y.re) >= larger(y.im, -y.im);
  const T large = mostly_real ? y.re : y.im;
  const T small = mostly_real ? y.im : y.re;
  const T ratio = small / large;
  Complex<T> above = mostly_real ? Complex<T>{x.re + x.im * ratio, x.im - x.re * ratio}
                                 : Complex<T>{x.im + x.re * ratio, x.im * ratio - x.re};
  T below = large + small * ratio;
  if (mostly_real && large == 0) {
    above = x;
    below = 0;
  }
  return {above.re / below, above.im / below};
}

/// For kernels that never divide, and need not carry its code.
template <class T>
OARLOCK_DEVICE T add_or_multiply(Operation operation, T x, T y) {
  if (operation == Operation::kAdd) return x + y;
  return operation == Operation::kSubtract ? x - y : x * y;
}

template <class T>
OARLOCK_DEVICE Pack<T> apply(Operation operation, Pack<T> x, Pack<T> y) {
  if (operation == Operation::kSecond) return y;
  if constexpr (kIsComplex<T>) {
    OARLOCK_UNROLL
    for (T& item : y.items) {
      if (operation >= Operation::kMultiplyByConjugate) item.im = -item.im;
    }
  }
  if constexpr (!std::is_integral_v<T>) {
    if (operation == Operation::kDivide || operation == Operation::kDivideByConjugate) {
      OARLOCK_UNROLL
      for (int item = 0; item < Pack<T>::kCount; ++item) {
        x.items[item] = x.items[item] / y.items[item];
      }
      return x;
    }
  }
  OARLOCK_UNROLL
  for (int item = 0; item < Pack<T>::kCount; ++item) {
    x.items[item] = add_or_multiply(operation, x.items[item], y.items[item]);
  }
  return x;
}

}  // namespace oarlock::gpu::elementwise
