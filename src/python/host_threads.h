// A framework's thread pool. Were ours to run beside it, the two would spin on the same cores.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

#include "base/thread_pool.h"
#include "oarlock/runtime.h"

namespace oarlock::python {

class HostThreads : public Executor {};

class PyTorchThreads final : public HostThreads {
 public:
  using Piece = void (*)(int64_t first, int64_t end, void* context);
  /// The form of torch_parallel_for, which returns 0 if all went well.
  using ParallelFor = int32_t (*)(int64_t first, int64_t end, int64_t grain, Piece, void* context);

  explicit PyTorchThreads(ParallelFor parallel_for) : parallel_for_(parallel_for) {}

  void run(int threads, const std::function<void()>& work) override {
    using Work = std::function<void()>;
    const Piece piece = [](int64_t, int64_t, void* given) { (*static_cast<Work*>(given))(); };
    if (parallel_for_(0, threads, 1, piece, const_cast<Work*>(&work)) != 0) work();
  }

 private:
  ParallelFor parallel_for_;
};

/// Our own pool, held to a framework's count, for a process in which the framework's is unusable.
class FewerThreads final : public HostThreads {
 public:
  explicit FewerThreads(int most) : most_(most) {}

  void run(int threads, const std::function<void()>& work) override {
    thread_pool().run(std::min(threads, most_), work);
  }

 private:
  int most_;
};

}  // namespace oarlock::python
