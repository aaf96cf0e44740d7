// Holding back ends to the reference, on this machine.
#pragma once

#include <string>
#include <vector>

#include "oarlock/export.h"
#include "oarlock/operator.h"

namespace oarlock {

/// How one kernel did on its operator's table of cases.
struct CheckResult {
  std::string op;
  DType dtype;
  std::string backend;
  int cases = 0;
  /// The largest error, in units of the type's epsilon times the size of its row.
  double worst_error = 0;
  /// The first case that went wrong, and how. Empty if none did.
  std::string failure;
  /// Beside `cases`, those that use an opt-in which the kernel does not accept.
  int declined = 0;
};

/// Runs each kernel of `backends` on awkward sizes, strides and values, and compares it with the
/// reference. It also fails one that writes outside its outputs, or changes an input.
/// `index` picks among devices of one kind.
OARLOCK_API std::vector<CheckResult> check_backends(const std::vector<Backend>& backends,
                                                    int32_t index = 0);

}  // namespace oarlock
