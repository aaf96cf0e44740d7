// Letting other Python threads run during a call.
#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <thread>

namespace oarlock::python {

class ReleasedGil {
 public:
  ReleasedGil() = default;
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;

  ~ReleasedGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      // Before 3.14, an interpreter that is exiting ends a daemon thread here by unwinding it,
      // which would abort the process. Later ones park the thread, and so do we.
      while (true) {
        std::this_thread::sleep_for(std::chrono::hours(1));
      }
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

template <class Work>
auto without_gil(const Work& work) {
  const ReleasedGil released;
  return work();
}

}  // namespace oarlock::python
