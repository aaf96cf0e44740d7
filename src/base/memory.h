// Aligned memory that starts with no particular value, and the caches above it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace oarlock {

inline constexpr int kCacheLineBytes = 64;

/// A stride for rows of `count` items: an odd number of cache lines, so that they use every set.
template <class T = std::byte>
constexpr int64_t skewed_stride(int64_t count) {
  constexpr int64_t kPerLine = kCacheLineBytes / sizeof(T);
  return ((count + kPerLine - 1) / kPerLine | 1) * kPerLine;
}

/// The second cache can wait for many more lines at once than the first.
enum class Cache { kFirst = 3, kSecond = 2 };

template <Cache kInto>
[[gnu::always_inline]] inline void prefetch_line(const void* place) {
  __builtin_prefetch(place, 0, static_cast<int>(kInto));
}

/// `count` values, which need not start on a cache line.
template <Cache kInto = Cache::kFirst, class T>
[[gnu::always_inline]] inline void prefetch(const T* values, int count) {
  constexpr int kPerLine = kCacheLineBytes / sizeof(T);
  for (int place = 0; place < count; place += kPerLine) {
    prefetch_line<kInto>(values + place);
  }
  prefetch_line<kInto>(values + count - 1);
}

struct Release {
  size_t bytes = 0;
  void operator()(void* memory) const;
};

using AlignedMemory = std::unique_ptr<void, Release>;

/// The product. Throws MemoryError, before it can overflow, if no machine has that much.
int64_t bytes_for(int64_t count, int64_t item_bytes);

/// For memory that is about to be written, as first touch is several times faster on huge pages.
void advise_huge_pages(void* memory, int64_t bytes);

/// Room for `count` items, on a cache line's boundary. Throws MemoryError with the size.
AlignedMemory allocate(int64_t count, int64_t item_bytes);

/// The same, for several owners.
std::shared_ptr<void> allocate_shared(int64_t count, int64_t item_bytes);

template <class T>
class Buffer {
 public:
  /// Two factors, so that a size too large to multiply out is still refused.
  explicit Buffer(int64_t count, int64_t each = 1)
      : memory_(allocate(count, each * static_cast<int64_t>(sizeof(T)))) {}

  [[nodiscard]] T* data() const { return static_cast<T*>(memory_.get()); }
  T& operator[](int64_t index) const { return data()[index]; }

 private:
  AlignedMemory memory_;
};

}  // namespace oarlock
