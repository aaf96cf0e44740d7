#include "ops/inverse/problem.h"

#include "base/message.h"

namespace oarlock::inversion {

void throw_singular(const Dims& shape, int64_t index, int step) {
  const Dims place = index_of(index, leading_dims(shape, 2));
  const std::string verdict = concat("is singular (pivot ", step, " is zero)");
  if (place.size() == 0) fail<SingularMatrixError>("inverse", "the matrix ", verdict);
  const std::string where =
      place.size() == 1 ? concat(place[0]) : concat("(", join(place, ", "), ")");
  fail<SingularMatrixError>("inverse", "the matrix at index ", where, " ", verdict,
                            "; inverse_ex returns the others");
}

}  // namespace oarlock::inversion
