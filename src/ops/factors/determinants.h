// Determinants that neither overflow nor underflow, and the forms in which operators give them.
#pragma once

#include <cstdint>

#include "ops/inverse/second_look/doubles.h"

namespace oarlock::factors {

using second_look::exponent_of;
using second_look::larger;
using second_look::shifted;
using second_look::smaller;

/// (real + imaginary * i) * 2^exponent.
struct Determinant {
  /// The factor's size must be from 2^-600 to 2^600.
  OARLOCK_PORTABLE void multiply(double other_real, double other_imaginary) {
    const double own = real;
    real = own * other_real - imaginary * other_imaginary;
    imaginary = own * other_imaginary + imaginary * other_real;
    if (size() < 0x1p-400 || size() > 0x1p400) normalize();
  }

  OARLOCK_PORTABLE void normalize() {
    if (!(size() > 0)) return;
    const int shift = exponent_of(size());
    real = shifted(real, -shift);
    imaginary = shifted(imaginary, -shift);
    exponent += shift;
  }

  [[nodiscard]] OARLOCK_PORTABLE double size() const { return larger(fabs(real), fabs(imaginary)); }

  double real = 1;
  double imaginary = 0;
  int64_t exponent = 0;
};

enum class Form : uint8_t {
  kValue,
  kLogarithm,  ///< a sign, and the logarithm of the magnitude
  kScaled,     ///< a number near 1, and the power of two that it lacks
};

/// Where a batch's determinants go, side by side. Without `values`, they are not wanted.
struct Determinants {
  OARLOCK_PORTABLE void record(int64_t index, Determinant own) const {
    if (values == nullptr) return;
    constexpr double kLn2 = 0.693147180559945309;
    own.normalize();
    const double modulus = sqrt(own.real * own.real + own.imaginary * own.imaginary);
    for (int part = 0; part < parts; ++part) {
      double value = part == 0 ? own.real : own.imaginary;
      if (form == Form::kValue) value = shifted(value, own.exponent);
      if (form == Form::kLogarithm && modulus > 0) value /= modulus;
      set(values, index * parts + part, value);
    }
    const auto exponent = static_cast<double>(own.exponent);
    if (form == Form::kLogarithm) set(scales, index, log(modulus) + exponent * kLn2);
    if (form == Form::kScaled) set(scales, index, exponent);
  }

  /// For a step that find_singularity gave.
  OARLOCK_PORTABLE void record_failure(int64_t index, int step) const {
    const double value = step > 0 ? 0 : second_look::not_a_number();
    record(index, {value, value, 0});
  }

  OARLOCK_PORTABLE void set(void* reals, int64_t place, double value) const {
    if (is_double) {
      static_cast<double*>(reals)[place] = value;
    } else {
      static_cast<float*>(reals)[place] = static_cast<float>(value);
    }
  }

  Form form = Form::kValue;
  void* values = nullptr;
  /// The second number of a form that has two.
  void* scales = nullptr;
  int parts = 1;
  bool is_double = false;
};

}  // namespace oarlock::factors
