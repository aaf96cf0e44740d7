// It changes the floating-point mode as it loads, as a library that is linked with -Ofast does.
#include <oarlock/extension.h>

#include <cfenv>

namespace {

[[gnu::constructor]] void round_upward() {
  std::fesetround(FE_UPWARD);
}

}  // namespace

OARLOCK_EXTENSION(ops) {}
