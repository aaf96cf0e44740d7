// What every back end does with the rare matrix whose inverse it cannot trust, so that they all
// give one verdict.
#pragma once

#include "ops/inverse/second_look/matrix.h"
#include "ops/inverse/second_look/modular.h"
#include "ops/inverse/second_look/wide_inverse.h"

namespace oarlock::second_look {

/// Rounding leaves a singular matrix with an rcond under ε. Over few entries it varies the most.
template <class Real>
OARLOCK_PORTABLE Real most_trusted_condition(int n) {
  return static_cast<Real>((sizeof(Real) == 4 ? 0x1p23 : 0x1p52) / (n <= 32 ? 8 : 1));
}

/// Past this 1-norm, of a matrix or of its inverse, the other's entries lose bits by underflow.
template <class Real>
OARLOCK_PORTABLE Real most_trusted_norm() {
  return static_cast<Real>(sizeof(Real) == 4 ? 0x1p112 : 0x1p1008);
}

/// A pivot above this many times the matrix's 1-norm shows that partial pivoting has failed.
template <class Real>
OARLOCK_PORTABLE Real most_trusted_growth(int n) {
  return static_cast<Real>(n + 1);
}

/// Whether an elimination that gave these 1-norms stands. It does not if either is NaN. The
/// rounding errors are those of the largest pivot, if that has outgrown the matrix.
template <class Real>
OARLOCK_PORTABLE bool is_trusted(int n, Real a_norm, Real y_norm, Real largest_pivot) {
  return a_norm + y_norm < most_trusted_norm<Real>() &&
         largest_pivot <= a_norm * most_trusted_growth<Real>(n) &&
         larger(a_norm, largest_pivot) * y_norm < most_trusted_condition<Real>(n);
}

/// What inverse_ex says of a matrix.
struct Verdict {
  int info;
  double rcond;
};

/// In the place of a step, for a matrix that has a NaN or an infinity.
inline constexpr int kNotFinite = -1;

/// The first column, from 1, that depends on those before it, or 0, or kNotFinite.
/// `find_step(slot, survey)` does as zero_pivot_step.
template <class Team, class FindStep>
OARLOCK_PORTABLE int find_singularity(const Team& team, const Matrix& a, Line* lines,
                                      const FindStep& find_step) {
  const Survey survey = survey_of(team, a, lines);
  if (!survey.is_finite()) return kNotFinite;
  // A prime can make a pivot vanish early, but cannot make a zero pivot anything else.
  int info = 0;
  for (int trial = 0; trial < kPrimes; ++trial) {
    const int step = find_step(slot_for(survey.digest, trial), survey);
    if (step == 0) return 0;
    info = larger(info, step);
  }
  return info;
}

/// By the plain method, in count_wides(a.n, a.parts) wides.
template <class Team>
OARLOCK_PORTABLE int find_singularity(const Team& team, const Matrix& a, Line* lines, Wide* wides) {
  return find_singularity(team, a, lines, [&](int slot, const Survey& survey) {
    return zero_pivot_step(team, a, Field(prime_in(slot)), survey, wides);
  });
}

/// Writes y, given what find_singularity said. `invert()` does as invert_wide.
template <class Team, class Invert>
OARLOCK_PORTABLE Verdict look_again(const Team& team, const Matrix& a, const Matrix& y, Line* lines,
                                    int step, const Invert& invert) {
  if (step == 0) {
    invert();
    return {0, reciprocal_condition(team, a, y, lines)};
  }
  fill(team, y, not_a_number());
  return step == kNotFinite ? Verdict{0, not_a_number()} : Verdict{step, 0};
}

/// The same by the plain methods. It needs a.n lines, and count_wides(a.n, a.parts) wides.
template <class Team>
OARLOCK_PORTABLE Verdict look_again(const Team& team, const Matrix& a, const Matrix& y, Line* lines,
                                    Wide* wides) {
  return look_again(team, a, y, lines, find_singularity(team, a, lines, wides),
                    [&] { invert_wide(team, a, y, lines, wides); });
}

}  // namespace oarlock::second_look
