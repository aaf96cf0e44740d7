// A framework's thread pool. Were ours to run beside it, the two would spin on the same cores.
#pragma once

#include <cstdint>
#include <functional>

#include "oarlock/runtime.h"

namespace oarlock::python {

class HostThreads final : public Executor {
 public:
  using Piece = void (*)(int64_t first, int64_t end, void* context);
  /// The form of torch_parallel_for, which returns 0 if all went well.
  using ParallelFor = int32_t (*)(int64_t first, int64_t end, int64_t grain, Piece, void* context);

  explicit HostThreads(ParallelFor parallel_for) : parallel_for_(parallel_for) {}

  void run(int threads, const std::function<void()>& work) override {
    using Work = std::function<void()>;
    const Piece piece = [](int64_t, int64_t, void* given) { (*static_cast<Work*>(given))(); };
    if (parallel_for_(0, threads, 1, piece, const_cast<Work*>(&work)) != 0) work();
  }

 private:
  ParallelFor parallel_for_;
};

}  // namespace oarlock::python
