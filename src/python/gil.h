// Letting other Python threads, and Python's signal handlers, run during a call.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "base/float_modes.h"
#include "base/interrupts.h"
#include "base/parallel.h"
#include "python/host_threads.h"

namespace oarlock::python {

/// Call it once, as the module is imported.
void find_main_thread();

/// In a worker of PyTorch's DataLoader, torch.get_num_threads().
std::optional<int> loader_threads();

/// What surrounds all work in C++. If a signal handler raises meanwhile, as Ctrl-C's does, the work
/// throws Interrupted, and Python's error is left set.
class ReleasedGil final : private Interrupts {
 public:
  ReleasedGil();
  ~ReleasedGil();

 private:
  bool ask_host() override;

  const StandardFloatModes modes_;
  const ScopedInterrupts interrupts_;
  std::optional<FewerThreads> fewer_threads_;
  std::optional<ScopedExecutor> executor_;
  PyThreadState* state_ = nullptr;
};

template <class Work>
auto without_gil(const Work& work) {
  const ReleasedGil released;
  return work();
}

}  // namespace oarlock::python
