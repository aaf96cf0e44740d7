// Elimination modulo a prime, with vectors that run along the rows. See
// ops/inverse/second_look/modular.h.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/cpu/inverse/micro_kernels.h"
#include "backends/cpu/simd_math.h"

OARLOCK_BEGIN_TARGET

inline constexpr int kDoubles = kLanes<double>;

OARLOCK_INLINE Doubles reduced(Doubles value, const second_look::Field& field) {
  constexpr double kRounder = second_look::kRounder;
  const Doubles quotient = multiply_add(value, splat(field.reciprocal), splat(kRounder)) - kRounder;
  return multiply_add(quotient, splat(-field.prime), value);
}

/// As Field::residue.
OARLOCK_INLINE Doubles residues_of(Doubles values, const second_look::Field& field,
                                   const second_look::Survey& survey) {
  using namespace second_look;
  using Words = WordsOf<Doubles>;
  // An integer written into this number's fraction adds to its value, and the reverse.
  constexpr double kCarrier = 0x1p52;
  constexpr uint64_t kFraction = (uint64_t{1} << kFractionBits) - 1;
  const auto carrier = Words(splat(kCarrier));
  const Doubles stored = Doubles(carrier | Words(values) << 1 >> (kFractionBits + 1)) - kCarrier;
  const Doubles significand =
      Doubles(carrier | (Words(values) & kFraction)) - (stored == 0 ? splat(kCarrier) : Doubles{});
  Doubles result = reduced(significand - field.offset(), field);
  Doubles rest = max(max(stored, splat(1.0)) - static_cast<double>(survey.least_binade), Doubles{});
  for (int most = survey.most_binade - survey.least_binade; most > 0; most -= kMostDoublings) {
    const Doubles now = min(rest, splat(double{kMostDoublings}));
    const auto factor = Doubles(Words(now + (kCarrier + kExponentBias)) << kFractionBits);
    result = reduced(result * factor, field);
    rest -= now;
  }
  return values < 0 ? -result : result;
}

inline void load_residues(const Residues& matrix, const second_look::Survey& survey, int row,
                          const double* real, const double* imaginary, double unit) {
  const second_look::Field field = matrix.field;
  double* const to = matrix.row(row);
  for (int column = 0; column < matrix.width; column += kDoubles) {
    Doubles sum = residues_of(load(real + column), field, survey);
    if (imaginary != nullptr) {
      const Doubles other = residues_of(load(imaginary + column), field, survey);
      sum = reduced(multiply_add(other, splat(unit), sum), field);
    }
    store(to + column, sum);
  }
}

inline void reduce_residues(const Residues& matrix, int row, int first) {
  const second_look::Field field = matrix.field;
  double* const entries = matrix.row(row);
  for (int column = first; column < matrix.width; column += kDoubles) {
    store(entries + column, reduced(load(entries + column), field));
  }
}

/// Swaps a row with a pivot into place, and returns where it was, or else n.
OARLOCK_INLINE int raise_pivot(const Residues& matrix, int step) {
  int chosen = step;
  while (chosen < matrix.n && matrix.field.reduced(matrix.row(chosen)[step]) == 0) {
    ++chosen;
  }
  if (chosen != step && chosen < matrix.n) {
    std::swap_ranges(matrix.row(step) + step, matrix.row(step) + matrix.width,
                     matrix.row(chosen) + step);
  }
  return chosen;
}

inline int eliminate_residue_panel(const Residues& matrix, int first, double* factors) {
  const second_look::Field field = matrix.field;
  const auto factors_of = [=](int64_t row) { return factors + row * kResiduePanel; };
  for (int step = first; step < first + kResiduePanel; ++step) {
    const int chosen = raise_pivot(matrix, step);
    if (chosen == matrix.n) return step + 1;
    if (chosen != step) {
      std::swap_ranges(factors_of(step), factors_of(step) + (step - first), factors_of(chosen));
    }
    const double pivot = field.reduced(matrix.row(step)[step]);
    const double minus_inverse = -field.power(pivot, static_cast<int>(field.prime) - 2);
    for (int row = step + 1; row < matrix.n; ++row) {
      factors_of(row)[step - first] =
          field.reduced(field.reduced(matrix.row(row)[step]) * minus_inverse);
    }
    for (int column = (step + 1) / kDoubles * kDoubles; column < first + kResiduePanel;
         column += kDoubles) {
      const Doubles own = reduced(load(matrix.row(step) + column), field);
      for (int row = step + 1; row < matrix.n; ++row) {
        double* const entries = matrix.row(row) + column;
        store(entries, multiply_add(splat(factors_of(row)[step - first]), own, load(entries)));
      }
    }
  }
  return 0;
}

/// Rows are multiplied by the pivot, which saves dividing by it.
inline int eliminate_last_residues(const Residues& matrix, int first) {
  const second_look::Field field = matrix.field;
  for (int step = first; step < matrix.n; ++step) {
    const int chosen = raise_pivot(matrix, step);
    if (chosen == matrix.n) return step + 1;
    const double* const own = matrix.row(step);
    const Doubles pivot = splat(own[step]);
    for (int row = chosen + 1; row < matrix.n; ++row) {
      double* const entries = matrix.row(row);
      const Doubles factor = splat(-entries[step]);
      for (int column = (step + 1) / kDoubles * kDoubles; column < matrix.n; column += kDoubles) {
        const Doubles scaled = load(entries + column) * pivot;
        store(entries + column, reduced(multiply_add(factor, load(own + column), scaled), field));
      }
    }
  }
  return 0;
}

OARLOCK_END_TARGET
