#include "base/memory.h"

#include <array>
#include <atomic>
#include <cstdio>
#include <new>
#include <utility>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "base/arithmetic.h"
#include "oarlock/error.h"

namespace oarlock {
namespace {

constexpr size_t kHugePageBytes = size_t{2} << 20;

// More than any machine has.
constexpr double kImpossibleBytes = 0x1p48;

// Slack after a small array would hide an overrun from the sanitizer.
#if defined(__SANITIZE_ADDRESS__)
constexpr bool kChecksBounds = true;
#else
constexpr bool kChecksBounds = false;
#endif

[[noreturn]] void refuse(double bytes) {
  std::array<char, 128> text{};
  std::snprintf(text.data(), text.size(), "cannot allocate %.0f bytes (%.1f GiB)", bytes,
                bytes / 0x1p30);
  throw MemoryError(text.data());
}

bool is_large(size_t bytes) {
  return bytes >= kHugePageBytes;
}

/// Aligning by hand takes a tenth less of a small call's time than asking the allocator to.
bool is_padded(size_t bytes) {
  return !is_large(bytes) && !kChecksBounds;
}

/// From 1 to a whole line.
size_t bytes_to_next_line(const std::byte* address) {
  return kCacheLineBytes - reinterpret_cast<uintptr_t>(address) % kCacheLineBytes;
}

std::align_val_t alignment_of(size_t bytes) {
  return std::align_val_t(is_large(bytes) ? kHugePageBytes : kCacheLineBytes);
}

// The system wipes every page that it hands out, which costs a sparse pattern a tenth of its time.
// A model asks for the same sizes in each layer, so the last few large blocks are kept.
class RecentBlocks {
 public:
  void* take(size_t bytes) {
    if (busy_.test_and_set()) return nullptr;
    void* memory = nullptr;
    for (Block& block : blocks_) {
      if (block.bytes != bytes) continue;
      memory = std::exchange(block, {}).memory;
      break;
    }
    busy_.clear();
    return memory;
  }

  bool keep(void* memory, size_t bytes) {
    if (bytes > kMostKeptBytes || busy_.test_and_set()) return false;
    std::array<Block, kMostKeptBlocks> newest{Block{memory, bytes}};
    size_t count = 1;
    for (const Block& block : blocks_) {
      if (block.memory != nullptr && count < newest.size() &&
          bytes + block.bytes <= kMostKeptBytes) {
        newest[count++] = block;
        bytes += block.bytes;
      } else {
        ::operator delete(block.memory, alignment_of(block.bytes));
      }
    }
    blocks_ = newest;
    busy_.clear();
    return true;
  }

 private:
  static constexpr size_t kMostKeptBlocks = 8;
  static constexpr size_t kMostKeptBytes = size_t{128} << 20;

  struct Block {
    void* memory = nullptr;
    size_t bytes = 0;
  };

  // Nobody waits for this, so neither a crowd of threads nor a fork can get stuck on it.
  std::atomic_flag busy_;
  std::array<Block, kMostKeptBlocks> blocks_;
};

RecentBlocks recent_blocks;

}  // namespace

void Release::operator()(void* memory) const {
  if (is_padded(bytes)) {
    auto* start = static_cast<std::byte*>(memory);
    return ::operator delete(start - std::to_integer<size_t>(start[-1]));
  }
  if (is_large(bytes) && recent_blocks.keep(memory, bytes)) return;
  ::operator delete(memory, alignment_of(bytes));
}

int64_t bytes_for(int64_t count, int64_t item_bytes) {
  const double wanted = static_cast<double>(count) * static_cast<double>(item_bytes);
  if (wanted > kImpossibleBytes) refuse(wanted);
  return count * item_bytes;
}

void advise_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  const auto skipped = -reinterpret_cast<uintptr_t>(memory) % kHugePageBytes;
  if (static_cast<size_t>(bytes) < skipped + kHugePageBytes) return;
  // It is only advice, so it may fail.
  madvise(static_cast<std::byte*>(memory) + skipped, bytes - skipped, MADV_HUGEPAGE);
#endif
}

AlignedMemory allocate(int64_t count, int64_t item_bytes) {
  const int64_t wanted = bytes_for(count, item_bytes);
  auto bytes = static_cast<size_t>(wanted);
  if (is_padded(bytes)) {
    auto* block = static_cast<std::byte*>(::operator new(bytes + kCacheLineBytes, std::nothrow));
    if (block == nullptr) refuse(static_cast<double>(wanted));
    const size_t padding = bytes_to_next_line(block);
    block[padding - 1] = static_cast<std::byte>(padding);
    return {block + padding, Release{bytes}};
  }
  if (is_large(bytes)) {
    bytes = round_up(bytes, kHugePageBytes);
    if (void* kept = recent_blocks.take(bytes)) return {kept, Release{bytes}};
  }
  void* memory = ::operator new(bytes, alignment_of(bytes), std::nothrow);
  if (memory == nullptr) refuse(static_cast<double>(wanted));
  advise_huge_pages(memory, wanted);
  return {memory, Release{bytes}};
}

std::shared_ptr<void> allocate_shared(int64_t count, int64_t item_bytes) {
  // This saves a second allocation, for the count.
  constexpr size_t kSmallBytes = 512;
  struct Small {
    Small() {}  // Leaves the bytes as they are.
    std::byte bytes[kSmallBytes + kCacheLineBytes];
  };
  const auto bytes = static_cast<size_t>(bytes_for(count, item_bytes));
  if (bytes > kSmallBytes || kChecksBounds) return allocate(count, item_bytes);
  std::shared_ptr<Small> block = std::make_shared<Small>();
  std::byte* start = block->bytes + bytes_to_next_line(block->bytes);
  return {std::move(block), start};
}

}  // namespace oarlock
