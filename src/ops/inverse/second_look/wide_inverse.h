// Inverting any regular matrix: Gauss-Jordan elimination in wide numbers, with complete pivoting.
//
// No row or column moves. In the end, entry (i, j) of the inverse lies in the row of column i's
// pivot, and in the column of row j's.
#pragma once

#include <cstdint>

#include "ops/inverse/second_look/matrix.h"
#include "ops/inverse/second_look/wide.h"

namespace oarlock::second_look {

/// The matrix, a step's multipliers, and its pivot's row.
constexpr int64_t count_wides(int n, int parts) {
  return (int64_t{n} + 2) * n * parts;
}

template <class Team>
class WideElimination {
 public:
  OARLOCK_PORTABLE WideElimination(const Team& team, const Matrix& a, Line* lines, Wide* wides)
      : team_(team), n_(a.n), parts_(a.parts), lines_(lines), wides_(wides) {}

  OARLOCK_PORTABLE void load(const Matrix& a) const {
    find_scales(team_, a, lines_);
    team_.share(n_, [&](Share columns) {
      for (const int column : columns) {
        lines_[column].pivot_row = lines_[column].pivot_column = -1;
      }
      for_each_part(columns, [&](int row, int column, int part) {
        at(row, column)[part] = widened(a.get(row, column, part));
      });
    });
  }

  /// Returns the pivot. A zero is replaced by what lies `lost_bits` below the entries around it.
  OARLOCK_PORTABLE WideComplex take_step(int lost_bits = kWideBits) const {
    const int column = choose_pivot_column();
    const int row = lines_[column].best_row;
    WideComplex pivot = get(row, column);
    if (pivot.real.high == 0 && pivot.imaginary.high == 0) {
      // If the matrix is regular, the true pivot is lost among the rounding errors.
      pivot.real = {1, 0, exponent_at(row, column) - lost_bits};
    }
    find_multipliers(row, column, reciprocal(pivot));
    update();
    return pivot;
  }

  /// Takes all the steps, and returns the determinant.
  OARLOCK_PORTABLE WideComplex run(int lost_bits = kWideBits) const {
    const WideComplex zero{wide_zero(), wide_zero()};
    WideComplex product{widened(1), wide_zero()};
    for (int step = 0; step < n_; ++step) {
      product = multiply_add(product, take_step(lost_bits), zero);
    }
    bool is_odd = false;
    for (int row = 0; row < n_; ++row) {
      for (int other = 0; other < row; ++other) {
        is_odd = is_odd != (lines_[other].pivot_column > lines_[row].pivot_column);
      }
    }
    return is_odd ? WideComplex{negated(product.real), negated(product.imaginary)} : product;
  }

  [[nodiscard]] OARLOCK_PORTABLE WideComplex of_inverse(int row, int column) const {
    return get(lines_[row].pivot_row, lines_[column].pivot_column);
  }

  OARLOCK_PORTABLE void store(const Matrix& y) const {
    team_.share(n_, [&](Share columns) {
      for_each_part(columns, [&](int row, int column, int part) {
        const Wide& value = at(lines_[row].pivot_row, lines_[column].pivot_column)[part];
        y.set(row, column, part, narrowed(value));
      });
    });
  }

 private:
  [[nodiscard]] OARLOCK_PORTABLE int multipliers() const { return n_; }
  [[nodiscard]] OARLOCK_PORTABLE int saved_row() const { return n_ + 1; }

  [[nodiscard]] OARLOCK_PORTABLE Wide* at(int row, int column) const {
    return wides_ + (int64_t{row} * n_ + column) * parts_;
  }
  [[nodiscard]] OARLOCK_PORTABLE WideComplex get(int row, int column) const {
    return {at(row, column)[0], parts_ == 2 ? at(row, column)[1] : wide_zero()};
  }
  OARLOCK_PORTABLE void set(int row, int column, const WideComplex& value) const {
    at(row, column)[0] = value.real;
    if (parts_ == 2) at(row, column)[1] = value.imaginary;
  }
  [[nodiscard]] OARLOCK_PORTABLE int exponent_at(int row, int column) const {
    return lines_[row].row_exponent + lines_[column].column_exponent;
  }

  template <class Visit>
  OARLOCK_PORTABLE void for_each_part(Share columns, const Visit& visit) const {
    for (int row = 0; row < n_; ++row) {
      for (const int column : columns) {
        for (int part = 0; part < parts_; ++part) {
          visit(row, column, part);
        }
      }
    }
  }

  /// Entries compete by the sizes that they would have if the rows and columns were scaled.
  [[nodiscard]] OARLOCK_PORTABLE int choose_pivot_column() const {
    team_.share(n_, [&](Share columns) {
      for (const int column : columns) {
        lines_[column].best_rank = -kLargest;
      }
      for_each_part(columns, [&](int row, int column, int part) {
        Line& line = lines_[column];
        if (lines_[row].pivot_column >= 0 || line.pivot_row >= 0) return;
        const Wide& value = at(row, column)[part];
        const double rank =
            static_cast<double>(value.exponent - exponent_at(row, column)) + fabs(value.high);
        if (rank <= line.best_rank) return;
        line.best_rank = rank;
        line.best_row = row;
      });
    });
    int best = 0;
    for (int column = 1; column < n_; ++column) {
      if (lines_[column].best_rank > lines_[best].best_rank) best = column;
    }
    return best;
  }

  /// It also takes the pivot's row and column out of the matrix, and leaves zeros.
  OARLOCK_PORTABLE void find_multipliers(int row, int column, const WideComplex& inverse) const {
    const WideComplex zero{wide_zero(), wide_zero()};
    const WideComplex factor{negated(inverse.real), negated(inverse.imaginary)};
    team_.share(n_, [&](Share lines) {
      for (const int line : lines) {
        set(multipliers(), line,
            line == row ? inverse : multiply_add(get(line, column), factor, zero));
        set(saved_row(), line,
            line == column ? WideComplex{widened(1), wide_zero()} : get(row, line));
        if (line != row) set(line, column, zero);
        set(row, line, zero);
        if (line == row) lines_[line].pivot_column = column;
        if (line == column) lines_[line].pivot_row = row;
      }
    });
  }

  OARLOCK_PORTABLE void update() const {
    team_.share(n_, [&](Share columns) {
      for (int row = 0; row < n_; ++row) {
        const WideComplex multiplier = get(multipliers(), row);
        if (multiplier.real.high == 0 && multiplier.imaginary.high == 0) continue;
        for (const int column : columns) {
          if (parts_ == 1) {
            *at(row, column) =
                multiply_add(multiplier.real, *at(saved_row(), column), *at(row, column));
          } else {
            set(row, column, multiply_add(multiplier, get(saved_row(), column), get(row, column)));
          }
        }
      }
    });
  }

  const Team& team_;
  int n_;
  int parts_;
  Line* lines_;
  Wide* wides_;
};

/// An entry that is too large for y's type comes out infinite, and spoils no other.
template <class Team>
OARLOCK_PORTABLE void invert_wide(const Team& team, const Matrix& a, const Matrix& y, Line* lines,
                                  Wide* wides) {
  const WideElimination<Team> elimination(team, a, lines, wides);
  elimination.load(a);
  for (int step = 0; step < a.n; ++step) {
    elimination.take_step();
  }
  elimination.store(y);
}

}  // namespace oarlock::second_look
