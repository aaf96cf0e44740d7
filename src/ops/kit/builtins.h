// Defining a built-in operator. It is done as an extension does it, except that its rule and its
// kernels take the core's own Call.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "core/call.h"
#include "oarlock/extension.h"

namespace oarlock {

struct Native {
  std::vector<DType> dtypes;
  void (*rule)(Call&) = nullptr;
  /// The plain kernel that defines it, for all its types. It accepts every opt-in.
  void (*reference)(Call&) = nullptr;
  decltype(Contract::cases) cases = nullptr;
  decltype(Contract::flops) flops = nullptr;
  /// "y=None" for each output that the reference can skip.
  std::vector<std::string> skips{};
};

class Builtins : public extension::Library {
 public:
  using Library::Library;

  void implement(const char* op, Native native) { natives.emplace_back(op, std::move(native)); }

  std::vector<std::pair<const char*, Native>> natives;
};

/// Calls `define_NAME` of each source src/ops/NAME.cc. The build writes it.
void define_all(Builtins& ops);

}  // namespace oarlock
