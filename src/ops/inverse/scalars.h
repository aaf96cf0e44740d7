// The four element types of the inverse, real and complex alike.
#pragma once

#include <complex>

#include "oarlock/dtype.h"

namespace oarlock::inversion {

template <class T>
using RealOf = decltype(std::real(T{}));

/// How many real numbers make a T.
template <class T>
inline constexpr int kPartsOf = dtype_of<T>() == dtype_of<RealOf<T>>() ? 1 : 2;

/// Unlike std::conj, this leaves a real number real.
template <class T>
T conjugate(T value) {
  if constexpr (kPartsOf<T> == 2) value = std::conj(value);
  return value;
}

template <class Visit>
void for_each_type(const Visit& visit) {
  visit(float{});
  visit(double{});
  visit(std::complex<float>{});
  visit(std::complex<double>{});
}

template <class Visit>
void visit_type(DType dtype, const Visit& visit) {
  for_each_type([&]<class T>(T zero) {
    if (dtype == dtype_of<T>()) visit(zero);
  });
}

}  // namespace oarlock::inversion
