// What back ends derive from an immutable definition, kept for as long as it lives.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <string_view>

namespace oarlock {

/// Finding a plan takes no lock. Of the threads that miss one, the first makes it and the others
/// wait. If it throws, or is left behind by a fork, another takes its place.
class PlanCache {
 public:
  struct Key {
    std::string_view kind;  ///< a literal that belongs to one type of plan
    std::array<int64_t, 2> parameters;

    bool operator==(const Key&) const = default;
  };

  PlanCache() = default;
  PlanCache(const PlanCache&) = delete;
  PlanCache& operator=(const PlanCache&) = delete;
  /// The plan that was finished last goes first, since it may use the others.
  ~PlanCache();

  template <class Plan, class Make>
  const Plan& find_or_make(const Key& key, Make make) {
    const void* plan = find(key);
    if (plan == nullptr) {
      const Turn turn(*this, key);
      plan = find(key);
      if (plan == nullptr) plan = keep(key, std::make_shared<const Plan>(make()));
    }
    return *static_cast<const Plan*>(plan);
  }

 private:
  struct Entry {
    Key key;
    std::shared_ptr<const void> plan;
    Entry* older = nullptr;
  };
  struct Claim;

  /// Waits until the plan exists or this thread may make it. While it lives, other threads wait.
  class Turn {
   public:
    Turn(PlanCache& cache, const Key& key);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

   private:
    Claim* held_ = nullptr;
  };

  [[nodiscard]] const void* find(const Key& key) const {
    for (const Entry* entry = newest_; entry != nullptr; entry = entry->older) {
      if (entry->key == key) return entry->plan.get();
    }
    return nullptr;
  }

  const void* keep(const Key& key, std::shared_ptr<const void> plan);

  std::atomic<Entry*> newest_{nullptr};
  std::atomic<Claim*> claims_{nullptr};
};

}  // namespace oarlock
