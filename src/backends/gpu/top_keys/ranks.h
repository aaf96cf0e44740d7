// Scores as words, which the two steps of top_keys pass between them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/gpu/threads.h"

namespace oarlock::gpu::choosing {

/// It is in the same order as the scores. A block that cannot be chosen has 0.
template <class Sum>
using Rank = std::conditional_t<sizeof(Sum) == sizeof(float), uint32_t, AtomicWord>;

template <class Sum>
OARLOCK_DEVICE Rank<Sum> rank_of(Sum score) {
  constexpr Rank<Sum> kSign = Rank<Sum>{1} << (8 * sizeof(Sum) - 1);
  if (std::isnan(score)) return 0;
  const auto bits = bits_as<Rank<Sum>>(score == 0 ? Sum{0} : score);
  return (bits & kSign) != 0 ? ~bits : bits | kSign;
}

/// The queries whose ranks exist at one time: some of each of some lists. A list is one head of k
/// in one batch item. Each of these rows has a rank for every block that its range touches.
template <class Word>
struct Batch {
  [[nodiscard]] OARLOCK_DEVICE Word* row(int64_t list, int64_t query) const {
    return ranks + (list * queries + query) * stride;
  }

  Word* ranks;
  int64_t stride;
  int64_t first_list;
  int64_t lists;
  int64_t first_query;
  int64_t queries;
};

}  // namespace oarlock::gpu::choosing
