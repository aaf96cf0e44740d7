// The methods that serve any matrix, on any team. They are the references, and what the kernels
// fall back on. Each needs a.n lines, and count_wides(a.n, a.parts) wides.
#pragma once

#include "ops/factors/determinants.h"
#include "ops/inverse/second_look/verdict.h"

namespace oarlock::factors {

using second_look::Line;
using second_look::Matrix;
using second_look::Share;
using second_look::Wide;
using second_look::wide_zero;
using second_look::WideComplex;
using second_look::widened;

/// a x = b, where b and x have `columns` columns, which may be none.
struct System {
  Matrix a;
  Matrix b;
  Matrix x;
  int columns;
};

OARLOCK_PORTABLE void set_entry(const Matrix& matrix, int row, int column, double real,
                                double imaginary) {
  matrix.set(row, column, 0, real);
  if (matrix.parts == 2) matrix.set(row, column, 1, imaginary);
}

OARLOCK_PORTABLE double imaginary_at(const Matrix& matrix, int row, int column) {
  return matrix.parts == 2 ? matrix.get(row, column, 1) : 0;
}

/// For a regular matrix. A column of b that is not finite gives a column of NaN.
template <class Team>
OARLOCK_PORTABLE Determinant solve_wide(const Team& team, const System& system, Line* lines,
                                        Wide* wides) {
  const second_look::WideElimination<Team> elimination(team, system.a, lines, wides);
  elimination.load(system.a);
  const WideComplex product = elimination.run();
  team.share(system.a.n, [&](Share rows) {
    for (const int row : rows) {
      for (int column = 0; column < system.columns; ++column) {
        WideComplex sum{wide_zero(), wide_zero()};
        double spoiled = 0;
        for (int k = 0; k < system.a.n && spoiled == 0; ++k) {
          const double real = system.b.get(k, column, 0);
          const double imaginary = imaginary_at(system.b, k, column);
          spoiled = real * 0 + imaginary * 0;
          sum = multiply_add(elimination.of_inverse(row, k), {widened(real), widened(imaginary)},
                             sum);
        }
        set_entry(system.x, row, column, narrowed(sum.real) + spoiled,
                  narrowed(sum.imaginary) + spoiled);
      }
    }
  });
  const int64_t exponent = larger(product.real.exponent, product.imaginary.exponent);
  return {shifted(product.real.high, product.real.exponent - exponent),
          shifted(product.imaginary.high, product.imaginary.exponent - exponent), exponent};
}

/// Whether entries of the inverse may have underflowed that a determinant of 2^exponent would bring
/// back. Their error is small beside the other cofactors, so it is mended only where that is cheap.
template <class Real>
OARLOCK_PORTABLE bool cofactors_may_underflow(int n, int64_t exponent) {
  return n <= 16 && exponent > (sizeof(Real) == 4 ? 64 : 512);
}

/// A finite number times the adjugate of any finite matrix, which is det(a) a^-1 if that exists.
template <class Team>
OARLOCK_PORTABLE void adjugate_wide(const Team& team, const Matrix& a, double real,
                                    double imaginary, const Matrix& to, Line* lines, Wide* wides) {
  // A pivot so small changes nothing, and cancels between the determinant and the inverse.
  constexpr int kLostBits = 1 << 24;
  const WideComplex zero{wide_zero(), wide_zero()};
  const second_look::WideElimination<Team> elimination(team, a, lines, wides);
  elimination.load(a);
  const WideComplex factor =
      multiply_add(elimination.run(kLostBits), {widened(real), widened(imaginary)}, zero);
  team.share(a.n, [&](Share rows) {
    for (const int row : rows) {
      for (int column = 0; column < a.n; ++column) {
        const WideComplex entry = multiply_add(factor, elimination.of_inverse(row, column), zero);
        set_entry(to, row, column, narrowed(entry.real) + 0.0, narrowed(entry.imaginary) + 0.0);
      }
    }
  });
}

/// The Hermitian matrix that a's lower triangle stands for. `to` may be `a`.
template <class Team>
OARLOCK_PORTABLE void fill_hermitian(const Team& team, const Matrix& a, const Matrix& to) {
  team.share(a.n, [&](Share rows) {
    for (const int row : rows) {
      for (int column = 0; column <= row; ++column) {
        const double real = a.get(row, column, 0);
        const double imaginary = column == row ? 0 : imaginary_at(a, row, column);
        set_entry(to, row, column, real, imaginary);
        set_entry(to, column, row, real, -imaginary);
      }
    }
  });
}

/// Cholesky's method for a finite matrix, in doubles that are scaled to a diagonal near 1. Returns
/// the step, from 1, whose pivot was not positive, or else 0, and then has written the factor.
template <class Team>
OARLOCK_PORTABLE int factor_plainly(const Team& team, const Matrix& a, const Matrix& factor,
                                    Wide* wides) {
  const int n = a.n;
  // A Wide's `high` holds the real part, and its `low` the imaginary one.
  const auto at = [=](int row, int column) -> Wide& { return wides[int64_t{row} * n + column]; };
  const auto shift_of = [&](int row) { return exponent_of(a.get(row, row, 0)) / 2; };
  const auto subtract_products = [&](int row, int column) {
    const int shift = -shift_of(row) - shift_of(column);
    Wide sum{shifted(a.get(row, column, 0), shift), shifted(imaginary_at(a, row, column), shift),
             0};
    for (int k = 0; k < column; ++k) {
      const Wide& one = at(row, k);
      const Wide& other = at(column, k);
      sum.high -= one.high * other.high + one.low * other.low;
      sum.low -= one.low * other.high - one.high * other.low;
    }
    return sum;
  };
  for (int column = 0; column < n; ++column) {
    const double pivot = subtract_products(column, column).high;
    if (!(pivot > 0)) return column + 1;
    const double root = sqrt(pivot);
    team.share(n, [&](Share rows) {
      for (const int row : rows) {
        Wide& entry = at(row, column);
        entry = {row == column ? root : 0, 0, 0};
        if (row > column) {
          const Wide sum = subtract_products(row, column);
          entry = {sum.high / root, sum.low / root, 0};
        }
        set_entry(factor, row, column, shifted(entry.high, shift_of(row)),
                  shifted(entry.low, shift_of(row)));
      }
    });
  }
  return 0;
}

/// Cholesky's `info`, from what find_singularity said and the step that failed. Either may be 0.
OARLOCK_PORTABLE int earlier_step(int one, int other) {
  return one == 0 || other == 0 ? one + other : smaller(one, other);
}

}  // namespace oarlock::factors
