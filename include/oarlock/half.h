// The two 16-bit floats. They only store: arithmetic on them is float's.
//
//   std::vector<BFloat16> data(8 * 128 * 64, BFloat16(0.5F));
//   const float first = data[0];
#pragma once

#include <bit>
#include <cstdint>

#include "oarlock/dtype.h"

namespace oarlock {

/// IEEE 754's binary16: 11 significant bits, up to 65504.
struct Float16 {
  Float16() = default;

  /// Rounds to nearest, with ties to even.
  explicit constexpr Float16(float value) : bits(0) {
    const auto word = std::bit_cast<uint32_t>(value);
    const uint32_t size = word & 0x7fffffff;
    uint32_t rounded = 0;
    if (size >= 0x47800000) {
      rounded = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    } else if (size < 0x38800000) {
      // The last place of 0.5 is worth the smallest subnormal, so the addition does the rounding.
      rounded = std::bit_cast<uint32_t>(std::bit_cast<float>(size) + 0.5F) & 0x7ff;
    } else {
      rounded = (size - kBiasGap + 0xfff + (size >> 13 & 1)) >> 13;
    }
    bits = static_cast<uint16_t>(rounded | (word >> 16 & 0x8000));
  }

  constexpr operator float() const {
    const uint32_t size = bits & 0x7fffU;
    const uint32_t word = size < 0x400
                              ? std::bit_cast<uint32_t>(static_cast<float>(size) * 0x1p-24F)
                              : (size << 13) + (size >= 0x7c00 ? 2 * kBiasGap : kBiasGap);
    return std::bit_cast<float>(word | (bits & 0x8000U) << 16);
  }

  /// Float's exponent bias less ours, in the place of float's exponent.
  static constexpr uint32_t kBiasGap = (127 - 15) << 23;

  uint16_t bits;
};

/// The upper half of a float: its range, with 8 significant bits.
struct BFloat16 {
  BFloat16() = default;

  /// Rounds to nearest, with ties to even.
  explicit constexpr BFloat16(float value) : bits(0) {
    const auto word = std::bit_cast<uint32_t>(value);
    const bool is_nan = (word & 0x7fffffff) > 0x7f800000;
    bits =
        static_cast<uint16_t>((is_nan ? word | 0x400000 : word + 0x7fff + (word >> 16 & 1)) >> 16);
  }

  constexpr operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

  uint16_t bits;
};

}  // namespace oarlock
