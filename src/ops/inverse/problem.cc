#include "ops/inverse/problem.h"

#include "base/message.h"
#include "base/parallel.h"

namespace oarlock::inversion {

void throw_singular(std::string_view op, const Dims& shape, int64_t index, int step) {
  const Dims place = index_of(index, leading_dims(shape, 2));
  const std::string verdict =
      op == "cholesky" ? concat("is not positive definite (pivot ", step, " is not positive)")
                       : concat("is singular (pivot ", step, " is zero)");
  if (place.size() == 0) fail<SingularMatrixError>(op, "the matrix ", verdict);
  const std::string where =
      place.size() == 1 ? concat(place[0]) : concat("(", join(place, ", "), ")");
  fail<SingularMatrixError>(op, "the matrix at index ", where, " ", verdict, "; ", op,
                            "_ex returns the others");
}

void share_batch(int64_t count, int64_t entries,
                 const std::function<void(int64_t, int64_t)>& visit) {
  constexpr int64_t kEntriesAtOnce = 1 << 15;
  const double cycles = static_cast<double>(count) * static_cast<double>(entries);
  parallel_parts(count, kEntriesAtOnce / (entries + 1) + 1, threads_for(cycles), visit);
}

}  // namespace oarlock::inversion
