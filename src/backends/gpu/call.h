// What every step of an operator has at hand, on the host.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "backends/gpu/memory.h"
#include "backends/gpu/packs.h"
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

/// A kernel that uses Call::kept accepts this.
inline constexpr const char* kPlansOnHost = "plans_on_host";

/// A call's arguments, its queue, and room for what it derives from them.
class Call : public extension::Call, public Queue {
 public:
  /// It is implicit, so that a kernel's lambda can take this in the place of the host's call.
  Call(const extension::Call& call)
      : extension::Call(call), Queue(call.device().index, call.stream()) {}
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() {
    if (!plans_used_.empty()) hold_for_queued_work(*this, std::move(plans_used_));
  }

  template <class T>
  [[nodiscard]] T attribute_or(const char* name, T fallback) const {
    return has(name) ? attribute<T>(name) : fallback;
  }

  /// At a multiple of 16 bytes. It lasts until the call's work is done, or else with the keeper.
  template <class T>
  [[nodiscard]] T* room(int64_t count) const {
    const int64_t bytes = times(count, sizeof(T));
    void* memory = keeper_ == nullptr
                       ? scratch<uint8_t>(bytes).data()
                       : keeper_->emplace_back(allocate_lasting(device_index(), bytes)).get();
    return static_cast<T*>(memory);
  }

  [[nodiscard]] void* room(DType type, int64_t count) const {
    return room<uint8_t>(times(count, type.bytes()));
  }

  /// Several in one allocation, as each costs a call to the framework.
  template <class... Items>
  [[nodiscard]] std::tuple<Items*...> rooms(std::array<int64_t, sizeof...(Items)> counts) const {
    constexpr std::array kSizes{sizeof(Items)...};
    std::array<int64_t, sizeof...(Items) + 1> starts{};
    for (size_t part = 0; part < counts.size(); ++part) {
      starts[part + 1] = starts[part] + ceil_div(times(counts[part], kSizes[part]), kPackBytes);
    }
    auto* all = room<Pack<uint8_t>>(starts.back());
    return [&]<size_t... kParts>(std::index_sequence<kParts...>) {
      return std::tuple{reinterpret_cast<Items*>(all + starts[kParts])...};
    }
    (std::index_sequence_for<Items...>());
  }

  /// It travels as a kernel's argument, since a copy from the host would wait for the stream.
  template <class T>
  [[nodiscard]] T* on_device(const T& value) const {
    T* to = room<T>(1);
    for_each(1, [=] __device__(int64_t) { *to = value; });
    return to;
  }

  /// As `plan`, for `make(lasting)`. That is this call, but on a stream of our own, and its room
  /// lasts for as long as the plan does or any work needs it. It finds the input's parts on the
  /// CPU.
  template <class Make, class Made = std::invoke_result_t<Make, const Call&>>
  Made kept(const char* name, int32_t kind, const Make& make) const {
    struct Kept {
      std::shared_ptr<Keeper> memory;
      Made made;
      Tidying tidying;
    };
    const Kept& found = plan(name, kind, [&] {
      const CaptureExemption exemption;
      const auto memory = std::make_shared<Keeper>();
      const Call lasting(*this, side_stream(device_index()), memory.get());
      const Made made = make(lasting);
      lasting.synchronize();
      return Kept{memory, made, {}};
    });
    plans_used_.push_back(found.memory);
    return found.made;
  }

 private:
  Call(const extension::Call& call, void* stream, Keeper* keeper)
      : extension::Call(call), Queue(call.device().index, stream), keeper_(keeper) {}

  Keeper* keeper_ = nullptr;
  mutable Keeper plans_used_;
};

}  // namespace oarlock::gpu
