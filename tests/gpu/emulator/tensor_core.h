// How NVIDIA's tensor cores add products of 16-bit floats. They line the exact products and the sum
// so far up with the largest exponent, cut each off, add them exactly, and cut off the result. So
// their errors are all towards zero, and grow with a sum's length.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace emulator {

struct TensorCore {
  /// `least_normal` is that of the operands' type. `count` is a multiple of `terms`.
  [[nodiscard]] float add_products(float sum, const float* left, const float* right, int count,
                                   float least_normal) const {
    for (int first = 0; first < count; first += terms) {
      sum = add_at_once(sum, left + first, right + first, least_normal);
    }
    return sum;
  }

  /// How many products are added in one step.
  int terms;
  /// What each keeps, below the largest exponent.
  int fraction_bits;

 private:
  /// The power of two that a number's exponent stands for, or 0.
  static double power_of(float value, float least_normal) {
    const auto power = std::bit_cast<float>(std::bit_cast<uint32_t>(value) & 0x7f800000);
    return value == 0 ? 0 : std::max(power, least_normal);
  }

  [[nodiscard]] float add_at_once(float sum, const float* left, const float* right,
                                  float least_normal) const {
    double plain = sum;
    double largest = power_of(sum, 0x1p-126F);
    for (int term = 0; term < terms; ++term) {
      const double product = static_cast<double>(left[term]) * right[term];
      if (product == 0) continue;
      plain += product;
      largest = std::max(largest,
                         power_of(left[term], least_normal) * power_of(right[term], least_normal));
    }
    if (largest == 0 || !std::isfinite(plain)) return static_cast<float>(plain);
    const double scale = static_cast<double>(1 << fraction_bits) / largest;
    auto total = static_cast<int64_t>(sum * scale);
    for (int term = 0; term < terms; ++term) {
      total += static_cast<int64_t>(static_cast<double>(left[term]) * right[term] * scale);
    }
    const double exact = static_cast<double>(total) / scale;
    const auto near = static_cast<float>(exact);
    if (std::abs(exact) >= 0x1p128 || std::abs(near) <= std::abs(exact)) return near;
    return std::bit_cast<float>(std::bit_cast<uint32_t>(near) - 1);
  }
};

inline constexpr TensorCore kAmpere{.terms = 8, .fraction_bits = 24};
inline constexpr TensorCore kHopper{.terms = 16, .fraction_bits = 25};

constexpr float least_normal_of(bool is_float16) {
  return is_float16 ? 0x1p-14F : 0x1p-126F;
}

}  // namespace emulator
