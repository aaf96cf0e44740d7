// The real floating types, as they are stored and as they are summed.
#pragma once

#include <cstddef>
#include <type_traits>

#include "oarlock/half.h"

namespace oarlock {

template <class T>
concept HalfFloat = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

constexpr bool is_half(DType dtype) {
  return dtype == kFloat16 || dtype == kBFloat16;
}

/// The type that arithmetic on stored values is done in.
template <class Storage>
using SumOf = std::conditional_t<HalfFloat<Storage>, float, Storage>;

constexpr DType sum_type(DType dtype) {
  return is_half(dtype) ? kFloat32 : dtype;
}

/// A result for storing. A half is rounded from the float that a kernel would have had.
template <class Storage>
Storage rounded_to(double value) {
  return static_cast<Storage>(static_cast<SumOf<Storage>>(value));
}

/// Calls `visit` with a number of this type, which is one of the four.
template <class Visit>
auto visit_float(DType dtype, Visit visit) {
  if (dtype == kFloat32) return visit(float{});
  if (dtype == kFloat16) return visit(Float16{});
  if (dtype == kBFloat16) return visit(BFloat16{});
  return visit(double{});
}

inline double read_float(const std::byte* from, DType dtype) {
  return visit_float(dtype,
                     [=]<class T>(T) -> double { return *reinterpret_cast<const T*>(from); });
}

inline void write_float(std::byte* to, DType dtype, double value) {
  visit_float(dtype, [=]<class T>(T) { *reinterpret_cast<T*>(to) = rounded_to<T>(value); });
}

}  // namespace oarlock
