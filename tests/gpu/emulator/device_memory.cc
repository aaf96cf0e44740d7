#include "device_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <map>
#include <new>

namespace emulator {
namespace {

constexpr size_t kMaxBytes = size_t{2} << 30;
// Less than the hardware's, so that a read past the end soon faults.
constexpr size_t kAlignment = 16;

size_t page_bytes() {
  return sysconf(_SC_PAGESIZE);
}

std::mutex mutex;
auto& allocations = *new std::map<const void*, Pages>;
// Opening and closing every allocation for every launch would take most of the time.
constexpr size_t kMostClosed = 6;
auto& closed = *new std::deque<const void*>;

size_t round_up(size_t count, size_t step) {
  return (count + step - 1) / step * step;
}

bool is_on_device(const void* address, size_t bytes) {
  auto after = allocations.upper_bound(address);
  return after != allocations.begin() &&
         static_cast<const char*>(address) + bytes <= (--after)->second.end();
}

}  // namespace

Pages::Pages(size_t bytes) : bytes_(round_up(bytes, page_bytes())) {
  void* all = mmap(nullptr, bytes_ + 2 * page_bytes(), PROT_NONE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (all == MAP_FAILED) throw std::bad_alloc();
  first_ = static_cast<char*>(all) + page_bytes();
  set_open(true);
}

Pages::~Pages() {
  munmap(first_ - page_bytes(), bytes_ + 2 * page_bytes());
}

void Pages::set_open(bool is_open) const {
  mprotect(first_, bytes_, is_open ? PROT_READ | PROT_WRITE : PROT_NONE);
}

Access::Access() : lock_(mutex) {
  for (const void* start : closed) {
    allocations.at(start).set_open(true);
  }
}

Access::~Access() {
  for (const void* start : closed) {
    allocations.at(start).set_open(false);
  }
}

Status allocate(void** memory, size_t bytes) {
  if (bytes > kMaxBytes) return kOutOfMemory;
  const std::lock_guard lock(mutex);
  auto node = allocations.extract(allocations.try_emplace(nullptr, bytes).first);
  const Pages& pages = node.mapped();
  std::memset(pages.begin(), 0xff, pages.end() - pages.begin());
  pages.set_open(false);
  node.key() = *memory = pages.end() - round_up(bytes, kAlignment);
  allocations.insert(std::move(node));
  closed.push_back(*memory);
  if (closed.size() > kMostClosed) {
    allocations.at(closed.front()).set_open(true);
    closed.pop_front();
  }
  ++state.allocations;
  ++state.live_allocations;
  state.largest_allocation = std::max(state.largest_allocation, static_cast<int64_t>(bytes));
  return kSuccess;
}

Status release(void* memory) {
  const std::lock_guard lock(mutex);
  if (allocations.erase(memory) == 0) return kInvalidValue;
  std::erase(closed, memory);
  --state.live_allocations;
  return kSuccess;
}

Status copy(void* to, const void* from, size_t bytes, Direction direction) {
  const Access access;
  if (!state.shares_memory && (is_on_device(to, bytes) == (direction == kDeviceToHost) ||
                               is_on_device(from, bytes) == (direction == kHostToDevice))) {
    return kInvalidValue;
  }
  if (direction == kHostToDevice) ++state.uploads;
  std::memcpy(to, from, bytes);
  return kSuccess;
}

Status fill(void* to, int byte, size_t bytes) {
  const Access access;
  if (!state.shares_memory && !is_on_device(to, bytes)) return kInvalidValue;
  std::memset(to, byte, bytes);
  return kSuccess;
}

}  // namespace emulator
