#include "backends/gpu/runtimes.h"

#if defined(OARLOCK_WITH_HIP) && defined(__linux__)
#include <link.h>

#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "oarlock/extension.h"

namespace oarlock::gpu {

void refuse_second_runtime() {
  // The loader counts the libraries that it has added, so most calls look at only one.
  static std::atomic<uint64_t> additions_seen{0};
  struct Search {
    uint64_t additions = 0;
    std::vector<std::string> runtimes;
  } search;
  const auto look = [](dl_phdr_info* library, size_t /*size*/, void* context) {
    Search& own = *static_cast<Search*>(context);
    own.additions = library->dlpi_adds;
    const std::string_view path = library->dlpi_name;
    if (path.substr(path.rfind('/') + 1).starts_with("libamdhip64"))
      own.runtimes.emplace_back(path);
    return own.additions == additions_seen ? 1 : 0;
  };
  dl_iterate_phdr(look, &search);
  if (search.runtimes.size() > 1) {
    extension::fail<DeviceError>(
        "two HIP runtimes are loaded, ", search.runtimes[0], " and ", search.runtimes[1],
        ", which cannot share streams; build Oarlock with the framework's version of ROCm, and "
        "import the framework first");
  }
  additions_seen = search.additions;
}

}  // namespace oarlock::gpu
#else
// CUDA's runtimes all go through one driver, and so share their streams.
void oarlock::gpu::refuse_second_runtime() {}
#endif
