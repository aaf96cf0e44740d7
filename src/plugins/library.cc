#include "oarlock/library.h"

#include <cfenv>
#include <map>
#include <mutex>
#include <utility>

#include "base/float_modes.h"
#include "base/message.h"
#include "plugins/definitions.h"
#include "plugins/errors.h"
#include "plugins/host.h"
#include "plugins/shared_library.h"

namespace oarlock {
namespace plugins {
namespace {

/// Puts this thread's floating-point mode back. A library that is linked with -Ofast or -mpc32, or
/// that needs one which is, changes it as it loads.
class KeptFloatEnvironment {
 public:
  KeptFloatEnvironment() { std::fegetenv(&kept_); }
  KeptFloatEnvironment(const KeptFloatEnvironment&) = delete;
  KeptFloatEnvironment& operator=(const KeptFloatEnvironment&) = delete;
  ~KeptFloatEnvironment() { std::fesetenv(&kept_); }

 private:
  // MinGW's fesetenv leaves the vector unit's rounding as it is.
  StandardFloatModes vector_modes_;
  std::fenv_t kept_{};
};

template <class Function>
Function* entry_point(void* library, const char* name) {
  void* symbol = find_symbol(library, name);
  if (symbol != nullptr) return reinterpret_cast<Function*>(symbol);
  throw BuildError(concat("it does not define ", name,
                          "; one of its sources must have an OARLOCK_EXTENSION block"));
}

Registry read_definitions(void* handle) {
  const uint32_t version =
      entry_point<decltype(oarlock_abi_version)>(handle, "oarlock_abi_version")();
  if (version != OARLOCK_ABI_VERSION) {
    throw BuildError(concat("it was built for ABI version ", version,
                            ", but this Oarlock has version ", OARLOCK_ABI_VERSION,
                            "; build it again with this one's headers"));
  }
  OarlockLibrary library;
  raise("oarlock_define",
        entry_point<decltype(oarlock_define)>(handle, "oarlock_define")(&host(), &library));
  if (library.mistake) std::rethrow_exception(library.mistake);
  return std::move(library.definitions).install();
}

}  // namespace
}  // namespace plugins

const Registry& load_library(const std::filesystem::path& path) {
  static std::mutex mutex;
  // Never destroyed, as another thread may be in a call when the process exits.
  static auto& loaded = *new std::map<void*, Registry>;
  const std::lock_guard lock(mutex);
  const plugins::KeptFloatEnvironment kept;
  try {
    void* handle = plugins::open_shared_library(path);
    if (const auto found = loaded.find(handle); found != loaded.end()) return found->second;
    return loaded.emplace(handle, plugins::read_definitions(handle)).first->second;
  } catch (const Error& error) {
    const std::u8string name = path.u8string();
    fail<BuildError>("load_library", std::string(name.begin(), name.end()), ": ", error.what());
  }
}

}  // namespace oarlock
