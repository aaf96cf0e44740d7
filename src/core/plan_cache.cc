#include "core/plan_cache.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#if !defined(_WIN32)
#include <pthread.h>
#endif

#include "base/parallel.h"

namespace oarlock {
namespace {

// Waiters poll, since a fork could leave a mutex or a condition variable held for good.
constexpr std::chrono::microseconds kFirstNap{20};
constexpr std::chrono::microseconds kLongestNap{2000};

// Threads are numbered as they first ask. Those below `first_living_thread` were left in a parent.
std::atomic<int64_t> next_thread{1};
std::atomic<int64_t> first_living_thread{1};

#if !defined(_WIN32)
[[maybe_unused]] const int kForkHandler =
    pthread_atfork(nullptr, nullptr, [] { first_living_thread = next_thread.load(); });
#endif

int64_t own_thread_number() {
  thread_local int64_t number = 0;
  if (number < first_living_thread) number = next_thread++;
  return number;
}

/// The list's node with the key of `fresh`, which is added if there is none.
template <class Node>
Node& find_or_add(std::atomic<Node*>& newest, std::unique_ptr<Node> fresh) {
  fresh->older = newest;
  do {
    for (Node* node = fresh->older; node != nullptr; node = node->older) {
      if (node->key == fresh->key) return *node;
    }
  } while (!newest.compare_exchange_weak(fresh->older, fresh.get()));
  return *fresh.release();
}

template <class Node>
void delete_list(Node* node) {
  while (node != nullptr) {
    delete std::exchange(node, node->older);
  }
}

}  // namespace

struct PlanCache::Claim {
  explicit Claim(const Key& key) : key(key) {}

  Key key;
  /// The number of the thread that is making the plan, or 0.
  std::atomic<int64_t> maker{0};
  Claim* older = nullptr;
};

PlanCache::~PlanCache() {
  delete_list(newest_.load());
  delete_list(claims_.load());
}

const void* PlanCache::keep(const Key& key, std::shared_ptr<const void> plan) {
  return find_or_add(newest_, std::make_unique<Entry>(Entry{key, std::move(plan)})).plan.get();
}

PlanCache::Turn::Turn(PlanCache& cache, const Key& key) {
  Claim& claim = find_or_add(cache.claims_, std::make_unique<Claim>(key));
  const int64_t own = own_thread_number();
  for (auto nap = kFirstNap; cache.find(key) == nullptr; nap = std::min(2 * nap, kLongestNap)) {
    int64_t maker = claim.maker;
    // A host's executor may start another call on a thread that is in the middle of planning.
    if (maker == own) return;
    if (maker < first_living_thread && claim.maker.compare_exchange_strong(maker, own)) {
      held_ = &claim;
      return;
    }
    stop_if_interrupted();
    std::this_thread::sleep_for(nap);
  }
}

PlanCache::Turn::~Turn() {
  if (held_ != nullptr) held_->maker = 0;
}

}  // namespace oarlock
