// What every step of an operator has at hand, on the host.
#pragma once

#include <cstdint>
#include <memory>
#include <type_traits>
#include <vector>

#include "backends/gpu/queue.h"

namespace oarlock::gpu {

using extension::Shape;

/// The product of two counts of elements.
inline int64_t times(int64_t one, int64_t other) {
  if (other != 0 && one > INT64_MAX / other) {
    fail<MemoryError>("cannot allocate ", one, " times ", other, " elements");
  }
  return one * other;
}

/// A call's arguments, its queue, and room for what it derives from them.
class Call : public extension::Call, public Queue {
 public:
  using Keeper = std::vector<std::shared_ptr<void>>;

  /// It is implicit, so that a kernel's lambda can take this in the place of the host's call.
  Call(const extension::Call& call, Keeper* keeper = nullptr)
      : extension::Call(call), Queue(call.device().index, call.stream()), keeper_(keeper) {}

  template <class T>
  [[nodiscard]] T attribute_or(const char* name, T fallback) const {
    return has(name) ? attribute<T>(name) : fallback;
  }

  /// At a multiple of 16 bytes. It lasts until the call's work is done, or else with the keeper.
  template <class T>
  [[nodiscard]] T* room(int64_t count) const {
    const int64_t bytes = times(count, sizeof(T));
    void* memory = keeper_ == nullptr ? scratch<uint8_t>(bytes).data()
                                      : keeper_->emplace_back(allocate_lasting(bytes)).get();
    return static_cast<T*>(memory);
  }

  [[nodiscard]] void* room(DType type, int64_t count) const {
    return room<uint8_t>(times(count, type.bytes()));
  }

  /// It travels as a kernel's argument, since a copy from the host would wait for the stream.
  template <class T>
  [[nodiscard]] T* on_device(const T& value) const {
    T* to = room<T>(1);
    for_each(1, [=] __device__(int64_t) { *to = value; });
    return to;
  }

  /// As `plan`, for `make(lasting)`. That is this call, but its room lasts as long as the plan.
  template <class Make, class Made = std::invoke_result_t<Make, const Call&>>
  Made kept(const char* name, int32_t kind, const Make& make) const {
    struct Kept {
      Keeper memory;
      Made made;
    };
    const auto make_kept = [&] {
      Kept own{};
      own.made = make(Call(*this, &own.memory));
      return own;
    };
    return plan(name, kind, make_kept).made;
  }

 private:
  Keeper* keeper_;
};

}  // namespace oarlock::gpu
