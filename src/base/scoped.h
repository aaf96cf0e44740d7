// What a thread's calls use for a while, without passing it to each.
#pragma once

#include <utility>

namespace oarlock {

/// While it lives, `value` is this thread's current T.
template <class T>
class Scoped {
 public:
  explicit Scoped(T* value) : outer_(std::exchange(current_, value)) {}
  Scoped(const Scoped&) = delete;
  Scoped& operator=(const Scoped&) = delete;
  ~Scoped() { current_ = outer_; }

  /// Null outside any scope.
  static T* current() { return current_; }

 private:
  static inline thread_local T* current_ = nullptr;
  T* outer_;
};

}  // namespace oarlock
