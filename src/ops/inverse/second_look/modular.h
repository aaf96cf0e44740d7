// Whether a matrix is exactly singular, by elimination modulo primes.
//
// Floats are integers times powers of two, so they have residues, and so has i where -1 is a
// square. A matrix that is regular modulo one prime is regular. One that is singular modulo three
// is taken to be singular. Its digest picks them from some 40,000, so no determinant is always
// unlucky.
#pragma once

#include <cstdint>

#include "ops/inverse/second_look/matrix.h"
#include "ops/inverse/second_look/wide.h"

namespace oarlock::second_look {

inline constexpr int kPrimes = 3;
/// A *slot* stands for a prime. Each trial has this many of its own.
inline constexpr int kSlotsOfTrial = 21845;

/// Adding this to a number under 2^51 rounds it to an integer.
inline constexpr double kRounder = 0x1.8p52;
/// A residue can be doubled this many times, and stay exact.
inline constexpr int kMostDoublings = 28;

/// Integers modulo a number under 2^23, as doubles. A *residue* is within about half of that from
/// zero, so a sum of 256 products of residues is exact.
struct Field {
  OARLOCK_PORTABLE explicit Field(int modulus) : prime(modulus), reciprocal(1 / prime) {}

  /// For an integer that is not close to 2^53.
  [[nodiscard]] OARLOCK_PORTABLE double reduced(double value) const {
    return value - prime * ((value * reciprocal + kRounder) - kRounder);
  }

  [[nodiscard]] OARLOCK_PORTABLE double power(double base, int exponent) const {
    double result = 1;
    for (; exponent > 0; exponent /= 2, base = reduced(base * base)) {
      if (exponent % 2 != 0) result = reduced(result * base);
    }
    return result;
  }

  /// The square root of -1, since 2 is no square modulo a prime that is 5 modulo 8.
  [[nodiscard]] OARLOCK_PORTABLE double imaginary_unit() const {
    return power(2, static_cast<int>(prime) / 4);
  }

  /// A multiple of the prime that takes any significand away from 2^53.
  [[nodiscard]] OARLOCK_PORTABLE double offset() const { return prime * 0x1p29; }

  /// The residue of a value, in units of the last bit of the least binade.
  [[nodiscard]] OARLOCK_PORTABLE double residue(double value, int least_binade) const {
    if (value == 0) return 0;
    const int binade = binade_of(value);
    double result =
        reduced(shifted(fabs(value), kExponentBias + kFractionBits - binade) - offset());
    for (int rest = binade - least_binade; rest > 0; rest -= kMostDoublings) {
      result = reduced(shifted(result, smaller(rest, +kMostDoublings)));
    }
    return value < 0 ? -result : result;
  }

  double prime;
  double reciprocal;
};

OARLOCK_PORTABLE int slot_for(uint64_t digest, int trial) {
  return trial * kSlotsOfTrial + static_cast<int>(scrambled(digest + trial) % kSlotsOfTrial);
}

/// For a number that is 5 modulo 8. Miller and Rabin's test, whose bases here are sure below 2^24.
OARLOCK_PORTABLE bool is_prime(int number) {
  const Field field(number);
  for (int base = 2; base <= 5; base = 2 * base - 1) {
    const double root = field.power(base, number / 4);
    if (fabs(root) != 1 && field.reduced(root * root) != -1) return false;
  }
  return true;
}

/// A prime that is 5 modulo 8, between about 2^22 and 2^23.
OARLOCK_PORTABLE int prime_in(int slot) {
  int number = (1 << 23) - 3 - 64 * slot;
  while (!is_prime(number)) {
    number -= 8;
  }
  return number;
}

/// The first column, from 1, that depends on those before it modulo the prime, or else 0.
template <class Team>
OARLOCK_PORTABLE int zero_pivot_step(const Team& team, const Matrix& a, const Field& field,
                                     const Survey& survey, Wide* scratch) {
  const int n = a.n;
  const auto at = [=](int row, int column) -> double& {
    return scratch[int64_t{row} * n + column].high;
  };
  const double unit = a.parts == 2 ? field.imaginary_unit() : 0;
  team.share(n, [&](Share columns) {
    for (int row = 0; row < n; ++row) {
      for (const int column : columns) {
        double sum = 0;
        for (int part = a.parts - 1; part >= 0; --part) {
          sum = sum * unit + field.residue(a.get(row, column, part), survey.least_binade);
        }
        at(row, column) = field.reduced(sum);
      }
    }
  });
  for (int step = 0; step < n; ++step) {
    int chosen = step;
    while (at(chosen, step) == 0) {
      if (++chosen == n) return step + 1;
    }
    // Rows are multiplied by the pivot, which saves dividing by it.
    team.share(n - step - 1, [&](Share later) {
      for (const int offset : later) {
        const int column = step + 1 + offset;
        const double displaced = at(step, column);
        at(step, column) = at(chosen, column);
        at(chosen, column) = displaced;
      }
      for (int row = chosen + 1; row < n; ++row) {
        for (const int offset : later) {
          const int column = step + 1 + offset;
          at(row, column) =
              field.reduced(at(row, column) * at(chosen, step) - at(row, step) * at(step, column));
        }
      }
    });
  }
  return 0;
}

}  // namespace oarlock::second_look
