// What back ends derive from an immutable definition, kept for as long as it lives.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <string_view>

namespace oarlock {

/// Takes no lock, so a fork cannot leave it stuck. Threads that race to make one plan may each
/// make it.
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
  ~PlanCache() {
    for (const Entry* entry = newest_; entry != nullptr;) {
      const std::unique_ptr<const Entry> owned(entry);
      entry = owned->older;
    }
  }

  template <class Plan, class Make>
  const Plan& find_or_make(const Key& key, Make make) {
    for (const Entry* entry = newest_; entry != nullptr; entry = entry->older) {
      if (entry->key == key) return *static_cast<const Plan*>(entry->plan.get());
    }
    const auto plan = std::make_shared<const Plan>(make());
    auto* entry = new Entry{key, plan, newest_};
    while (!newest_.compare_exchange_weak(entry->older, entry)) {
    }
    return *plan;
  }

 private:
  struct Entry {
    Key key;
    std::shared_ptr<const void> plan;
    const Entry* older;
  };

  std::atomic<const Entry*> newest_{nullptr};
};

}  // namespace oarlock
