// A matrix of any of the inverse's types, and the passes over it that take no elimination.
#pragma once

#include <cstdint>

#include "ops/inverse/second_look/doubles.h"

namespace oarlock::second_look {

struct Matrix {
  [[nodiscard]] OARLOCK_PORTABLE double get(int row, int column, int part) const {
    const int64_t at = row * stride + int64_t{column} * parts + part;
    return is_double ? static_cast<const double*>(data)[at] : static_cast<const float*>(data)[at];
  }

  OARLOCK_PORTABLE void set(int row, int column, int part, double value) const {
    const int64_t at = row * stride + int64_t{column} * parts + part;
    if (is_double) {
      static_cast<double*>(data)[at] = value;
    } else {
      static_cast<float*>(data)[at] = static_cast<float>(value);
    }
  }

  /// The larger part's magnitude.
  [[nodiscard]] OARLOCK_PORTABLE double size(int row, int column) const {
    return larger(fabs(get(row, column, 0)), parts == 2 ? fabs(get(row, column, 1)) : 0);
  }

  void* data;
  /// The reals from one row to the next.
  int64_t stride;
  /// Its rows. Unless a function says otherwise, it is square.
  int n;
  /// 1, or 2 for complex numbers.
  int parts;
  bool is_double;
};

/// What one pass learns of some entries' parts.
struct Survey {
  OARLOCK_PORTABLE void absorb(const Survey& other) {
    least_binade = smaller(least_binade, other.least_binade);
    most_binade = larger(most_binade, other.most_binade);
    digest += other.digest;
  }

  [[nodiscard]] OARLOCK_PORTABLE bool is_finite() const { return most_binade < kBinadeOfNan; }

  static constexpr int kBinadeOfNan = 0x7ff;

  /// Zeros count for neither.
  int least_binade;
  int most_binade;
  /// Of the values and their places.
  uint64_t digest;
};

/// Scratch for the row and the column of one number.
struct Line {
  Survey survey;
  double sum;
  /// Dividing each entry by 2 to its row's and its column's leaves every row and column near 1.
  int row_exponent;
  int column_exponent;
  /// The exponents of their largest entries.
  int row_top;
  int column_top;
  /// Where the row's pivot and the column's were, or -1.
  int pivot_column;
  int pivot_row;
  /// The column's best pivot.
  int best_row;
  double best_rank;
};

OARLOCK_PORTABLE double squared(double value) {
  return value * value;
}

OARLOCK_PORTABLE uint64_t scrambled(uint64_t bits) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 32) * kGoldenRatio;
  bits = (bits ^ bits >> 29) * kGoldenRatio;
  return bits ^ bits >> 32;
}

template <class Team>
OARLOCK_PORTABLE Survey survey_of(const Team& team, const Matrix& a, Line* lines) {
  team.share(a.n, [&](Share rows) {
    for (const int row : rows) {
      Survey survey{Survey::kBinadeOfNan, 0, 0};
      for (int column = 0; column < a.n; ++column) {
        for (int part = 0; part < a.parts; ++part) {
          const double value = a.get(row, column, part);
          if (value == 0) continue;
          const auto place = static_cast<uint64_t>((int64_t{row} * a.n + column) * 2 + part);
          survey.absorb({binade_of(value), binade_of(value),
                         scrambled(with_bits_of<uint64_t>(value) + place)});
        }
      }
      lines[row].survey = survey;
    }
  });
  Survey all = lines[0].survey;
  for (int row = 1; row < a.n; ++row) {
    all.absorb(lines[row].survey);
  }
  return all;
}

template <class Team>
OARLOCK_PORTABLE void fill(const Team& team, const Matrix& y, double value) {
  team.share(y.n, [&](Share rows) {
    for (const int row : rows) {
      for (int column = 0; column < y.n; ++column) {
        for (int part = 0; part < y.parts; ++part) {
          y.set(row, column, part, value);
        }
      }
    }
  });
}

/// Sets the lines' exponents, for a finite matrix with no row or column of zeros. Either the rows
/// are scaled first or the columns are, whichever leaves the rows nearer to orthogonal.
template <class Team>
OARLOCK_PORTABLE void find_scales(const Team& team, const Matrix& a, Line* lines) {
  // The second time, a row's entries are scaled by their columns' tops, and the reverse.
  const auto find_most = [&](int Line::*of_row, int Line::*of_column, bool is_second) {
    team.share(a.n, [&](Share own) {
      for (const int row : own) {
        int most = kNoExponent;
        for (int column = 0; column < a.n; ++column) {
          const int exponent = exponent_of(a.size(row, column));
          most = larger(most, is_second ? exponent - lines[column].column_top : exponent);
        }
        lines[row].*of_row = most;
        lines[row].*of_column = kNoExponent;
      }
      for (int row = 0; row < a.n; ++row) {
        const int top = is_second ? lines[row].row_top : 0;
        for (const int column : own) {
          int& most = lines[column].*of_column;
          most = larger(most, exponent_of(a.size(row, column)) - top);
        }
      }
    });
  };
  find_most(&Line::row_top, &Line::column_top, false);
  find_most(&Line::row_exponent, &Line::column_exponent, true);
  // The logarithm of Hadamard's bound, in eighths, with the rows first less that with the columns.
  team.share(a.n, [&](Share rows) {
    for (const int row : rows) {
      Line& own = lines[row];
      double one = 0;
      double other = 0;
      for (int column = 0; column < a.n; ++column) {
        const double size = a.size(row, column);
        one += squared(shifted(size, -own.row_top - lines[column].column_exponent));
        other += squared(shifted(size, -own.row_exponent - lines[column].column_top));
      }
      own.sum = exponent_of(squared(squared(one / other))) +
                8 * (own.row_top + own.column_exponent - own.row_exponent - own.column_top);
    }
  });
  double excess = 0;
  for (int row = 0; row < a.n; ++row) {
    excess += lines[row].sum;
  }
  team.share(a.n, [&](Share own) {
    for (const int index : own) {
      Line& line = lines[index];
      if (excess < 0) {
        line.row_exponent = line.row_top;
      } else {
        line.column_exponent = line.column_top;
      }
    }
  });
}

/// The 1-norm of a times 2^shift.
template <class Team>
OARLOCK_PORTABLE double one_norm(const Team& team, const Matrix& a, int shift, Line* lines) {
  const double factor = shifted(1, shift);
  team.share(a.n, [&](Share columns) {
    for (const int column : columns) {
      lines[column].sum = 0;
    }
    for (int row = 0; row < a.n; ++row) {
      for (const int column : columns) {
        const double real = a.get(row, column, 0) * factor;
        const double imaginary = a.parts == 2 ? a.get(row, column, 1) * factor : 0;
        lines[column].sum += a.parts == 2 ? sqrt(real * real + imaginary * imaginary) : fabs(real);
      }
    }
  });
  double most = 0;
  for (int column = 0; column < a.n; ++column) {
    most = larger(most, lines[column].sum);
  }
  return most;
}

/// 1 / (|a| |y|) in the 1-norm, even if a norm overflows. It is 0 if y has an infinity.
template <class Team>
OARLOCK_PORTABLE double reciprocal_condition(const Team& team, const Matrix& a, const Matrix& y,
                                             Line* lines) {
  // Between these, squares and the product of two norms neither overflow nor underflow.
  constexpr double kLeast = 0x1p-500;
  constexpr double kMost = 0x1p500;
  constexpr int kShift = 600;
  double product = 1;
  int shifts = 0;
  for (int which = 0; which < 2; ++which) {
    const Matrix& matrix = which == 0 ? a : y;
    const double norm = one_norm(team, matrix, 0, lines);
    const int shift = norm < kLeast ? kShift : norm > kMost ? -kShift : 0;
    product *= shift == 0 ? norm : one_norm(team, matrix, shift, lines);
    shifts += shift;
  }
  return smaller(shifted(1 / product, shifts), 1.0);
}

}  // namespace oarlock::second_look
