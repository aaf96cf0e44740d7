// The threads that work on one matrix.
//
// A *team* has one method, share(count, visit). It splits the numbers below `count` into shares,
// calls visit(share) for each, and returns when all are done. Code outside `visit` only reads the
// matrix and the scratch, so every thread of a GPU's block may run it, and they all agree.
#pragma once

#include "base/portable.h"

namespace oarlock::second_look {

/// The numbers from `next` up to `limit`, in steps, for a range-based loop.
struct Share {
  [[nodiscard]] OARLOCK_PORTABLE Share begin() const { return *this; }
  [[nodiscard]] OARLOCK_PORTABLE int end() const { return limit; }
  OARLOCK_PORTABLE int operator*() const { return next; }
  OARLOCK_PORTABLE void operator++() { next += step; }
  OARLOCK_PORTABLE bool operator!=(int last) const { return next < last; }

  int next;
  int limit;
  int step;
};

}  // namespace oarlock::second_look
