// The pool's threads, as a team that Ctrl-C can stop.
#pragma once

#include <functional>

#include "base/parallel.h"
#include "ops/inverse/second_look/team.h"

namespace oarlock::second_look {

struct PoolTeam {
  template <class Visit>
  void share(int count, const Visit& visit) const {
    // Less than this is over before asking would pay.
    constexpr int kLeastInterruptible = 64;
    if (count >= kLeastInterruptible) stop_if_interrupted();
    if (threads == 1) return visit(Share{0, count, 1});
    const auto task = [&](int64_t part) {
      visit(Share{static_cast<int>(count * part / threads),
                  static_cast<int>(count * (part + 1) / threads), 1});
    };
    parallel_for(threads, threads, std::cref(task));
  }

  int threads;
};

}  // namespace oarlock::second_look
