// Reading elements whose type is known only at run time.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/gpu/complex.h"
#include "oarlock/dtype.h"

namespace oarlock::gpu {

template <class To, class From>
OARLOCK_ANYWHERE To cast_to(From value) {
  if constexpr (kIsComplex<To>) {
    using Part = RealOf<To>;
    return {static_cast<Part>(real_part(value)), static_cast<Part>(imaginary_part(value))};
  } else {
    return static_cast<To>(real_part(value));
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

/// Of any type but the 16-bit floats. If To is an integer, so must the element be.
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

}  // namespace oarlock::gpu
