// When the backward pass may not take a row's weights from its lse, for every back end.
//
// lse is top + log(total), where top is the row's highest score and total its sum of
// exp(score - top). Rounding a large lse loses digits of the total, and near 1e9 all of them, so
// exp(score - lse) no longer adds up to 1. Such an lse is coarse. The backward pass then recounts
// the row: it finds top and total again, from the very scores that it goes on to use.
#pragma once

#include <cfloat>

#include "ops/attention/any_device.h"

namespace oarlock::attention {

/// Below the limit, rounding lse changes a weight by at most 16 epsilons of its type, or by a
/// sixteenth of the rounding of a 16-bit result.
template <class Storage, class Sum>
OARLOCK_ON_ANY_DEVICE bool is_coarse(Sum lse) {
  constexpr Sum kLimit = sizeof(Storage) < sizeof(float) ? 1024 : 64;
  constexpr auto kLargest = static_cast<Sum>(sizeof(Sum) == sizeof(float) ? FLT_MAX : DBL_MAX);
  const Sum size = lse < 0 ? -lse : lse;
  return size >= kLimit && size <= kLargest;
}

/// Whether a recount, which gave top + log_total, may stand in for lse. An lse that exceeds it by
/// more than rounding was merged with that of other keys, whose share only lse knows.
///
/// `dot_size` bounds the sum of a score's terms, if the forward pass added them in another order.
template <class Sum>
OARLOCK_ON_ANY_DEVICE bool recount_explains(Sum lse, Sum top, Sum log_total, Sum dot_size = 0) {
  constexpr auto kEpsilon =
      static_cast<Sum>(sizeof(Sum) == sizeof(float) ? FLT_EPSILON : DBL_EPSILON);
  return lse - top - log_total <= 4 * kEpsilon * ((lse < 0 ? -lse : lse) + dot_size);
}

}  // namespace oarlock::attention
