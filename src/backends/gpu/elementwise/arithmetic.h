// Arithmetic on single elements, with the CPU's roundings.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/gpu/numbers.h"
#include "oarlock/dtype.h"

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

template <class T>
inline constexpr bool kIsComplex = std::is_class_v<T>;

/// Calls `visit` with the type that computes in `dtype`. Integers are unsigned, so that they wrap.
template <class Visit>
void visit_type(DType dtype, const Visit& visit) {
  if (dtype == kFloat32) return visit(float{});
  if (dtype == kFloat64) return visit(double{});
  if (dtype == kComplex64) return visit(Complex<float>{});
  if (dtype == kComplex128) return visit(Complex<double>{});
  dtype.bits == 32 ? visit(uint32_t{}) : visit(uint64_t{});
}

template <class T>
OARLOCK_DEVICE Complex<T> operator+(Complex<T> x, Complex<T> y) {
  return {x.re + y.re, x.im + y.im};
}
template <class T>
OARLOCK_DEVICE Complex<T> operator-(Complex<T> x, Complex<T> y) {
  return {x.re - y.re, x.im - y.im};
}
template <class T>
OARLOCK_DEVICE Complex<T> operator*(Complex<T> x, Complex<T> y) {
  return {x.re * y.re - x.im * y.im, x.im * y.re + x.re * y.im};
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

template <class To, class From>
OARLOCK_ANYWHERE To cast_to(From value) {
  if constexpr (kIsComplex<To>) {
    using Part = decltype(To::re);
    if constexpr (kIsComplex<From>) {
      return {static_cast<Part>(value.re), static_cast<Part>(value.im)};
    } else {
      return {static_cast<Part>(value), 0};
    }
  } else if constexpr (kIsComplex<From>) {
    return static_cast<To>(value.re);
  } else {
    return static_cast<To>(value);
  }
}

template <class From>
OARLOCK_ANYWHERE From element_at(const void* data, int64_t place) {
  return static_cast<const From*>(data)[place];
}

template <class To>
OARLOCK_ANYWHERE To load_integer_as(const void* data, DType dtype, int64_t place) {
  uint64_t bits = 0;
  if (dtype.bits == 8) bits = element_at<uint8_t>(data, place);
  if (dtype.bits == 16) bits = element_at<uint16_t>(data, place);
  if (dtype.bits == 32) bits = element_at<uint32_t>(data, place);
  if (dtype.bits == 64) bits = element_at<uint64_t>(data, place);
  if (dtype.kind == DType::Kind::kBool) return cast_to<To>(bits != 0 ? 1 : 0);
  if (dtype.kind == DType::Kind::kUInt) return cast_to<To>(bits);
  const int unused = 64 - dtype.bits;
  return cast_to<To>(static_cast<int64_t>(bits << unused) >> unused);
}

/// An element of any type. Promotion never turns a float into an integer.
template <class To>
OARLOCK_ANYWHERE To load_as(const void* data, DType dtype, int64_t place) {
  if constexpr (!std::is_integral_v<To>) {
    if (dtype.kind == DType::Kind::kFloat) {
      return dtype.bits == 32 ? cast_to<To>(element_at<float>(data, place))
                              : cast_to<To>(element_at<double>(data, place));
    }
    if (dtype.kind == DType::Kind::kComplex) {
      return dtype.bits == 64 ? cast_to<To>(element_at<Complex<float>>(data, place))
                              : cast_to<To>(element_at<Complex<double>>(data, place));
    }
  }
  return load_integer_as<To>(data, dtype, place);
}

}  // namespace oarlock::gpu::elementwise
