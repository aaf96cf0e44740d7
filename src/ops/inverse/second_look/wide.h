// Numbers with twice a double's precision, which neither overflow nor underflow.
#pragma once

#include <cstdint>

#include "ops/inverse/second_look/doubles.h"

namespace oarlock::second_look {

/// (high + low) * 2^exponent. The magnitude of `high` is from 1 up to 2, unless the number is 0.
struct Wide {
  double high;
  double low;
  int64_t exponent;
};

/// The bits of a Wide that outlast some rounding errors.
inline constexpr int kWideBits = 100;

OARLOCK_PORTABLE Wide wide_zero() {
  return {0, 0, -(int64_t{1} << 60)};
}

/// (one + other) * 2^exponent, exactly.
OARLOCK_PORTABLE Wide widened(double one, double other = 0, int64_t exponent = 0) {
  const double sum = one + other;
  if (sum == 0) return wide_zero();
  const double of_other = sum - one;
  const double error = (one - (sum - of_other)) + (other - of_other);
  const int shift = exponent_of(sum);
  return {shifted(sum, -shift), shifted(error, -shift), exponent + shift};
}

/// The rounding error of one * other, by Dekker's splitting. It holds whether or not the compiler
/// fuses, since the halves are cut from the bits.
OARLOCK_PORTABLE double product_error(double one, double other, double product) {
  const auto upper = [](double value) {
    constexpr uint64_t kHalf = uint64_t{1} << 26;
    return with_bits_of<double>((with_bits_of<uint64_t>(value) + kHalf) & ~(2 * kHalf - 1));
  };
  const double one_low = one - upper(one);
  const double other_low = other - upper(other);
  return (upper(one) * upper(other) - product) + upper(one) * other_low + one_low * upper(other) +
         one_low * other_low;
}

OARLOCK_PORTABLE double narrowed(const Wide& value) {
  return value.high == 0 ? 0 : shifted(value.high, value.exponent);
}

OARLOCK_PORTABLE Wide negated(const Wide& value) {
  return {-value.high, -value.low, value.exponent};
}

/// a * b + c. What cancels down to the rounding errors is 0, as it most likely should be.
OARLOCK_PORTABLE Wide multiply_add(const Wide& a, const Wide& b, const Wide& c) {
  if (a.high == 0 || b.high == 0) return c;
  const int64_t exponent = larger(a.exponent + b.exponent, c.exponent);
  const auto factor_for = [exponent](int64_t own) {
    return exponent - own > int64_t{4} * kWideBits ? 0 : shifted(1, own - exponent);
  };
  const double rounded = a.high * b.high;
  const double rest = product_error(a.high, b.high, rounded) + (a.high * b.low + a.low * b.high);
  const double of_product = factor_for(a.exponent + b.exponent);
  const double of_c = factor_for(c.exponent);

  const double one = rounded * of_product;
  const double other = c.high * of_c;
  const double sum = one + other;
  const double of_other = sum - one;
  const double error = (one - (sum - of_other)) + (other - of_other);
  const Wide result = widened(sum, error + (rest * of_product + c.low * of_c), exponent);
  return result.exponent < exponent - kWideBits ? wide_zero() : result;
}

OARLOCK_PORTABLE Wide reciprocal(const Wide& value) {
  const double guess = 1 / value.high;
  const double product = guess * value.high;
  const double miss = (1 - product) - product_error(guess, value.high, product) - guess * value.low;
  return widened(guess, guess * miss, -value.exponent);
}

/// A real number has an imaginary part of 0, which costs little.
struct WideComplex {
  Wide real;
  Wide imaginary;
};

OARLOCK_PORTABLE WideComplex multiply_add(const WideComplex& a, const WideComplex& b,
                                          const WideComplex& c) {
  return {multiply_add(negated(a.imaginary), b.imaginary, multiply_add(a.real, b.real, c.real)),
          multiply_add(a.imaginary, b.real, multiply_add(a.real, b.imaginary, c.imaginary))};
}

OARLOCK_PORTABLE WideComplex reciprocal(const WideComplex& value) {
  const auto& [real, imaginary] = value;
  if (imaginary.high == 0) return {reciprocal(real), wide_zero()};
  const Wide factor =
      reciprocal(multiply_add(real, real, multiply_add(imaginary, imaginary, wide_zero())));
  return {multiply_add(real, factor, wide_zero()),
          multiply_add(negated(imaginary), factor, wide_zero())};
}

}  // namespace oarlock::second_look
