#include "base/memory.h"

#include <array>
#include <cstdio>
#include <new>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "oarlock/error.h"

namespace oarlock {
namespace {

constexpr size_t kHugePageBytes = size_t{2} << 20;

// More than any machine has. Refusing it here keeps the size from overflowing.
constexpr double kImpossibleBytes = 0x1p48;

[[noreturn]] void refuse(double bytes) {
  std::array<char, 128> text{};
  std::snprintf(text.data(), text.size(), "cannot allocate %.0f bytes (%.1f GiB)", bytes,
                bytes / 0x1p30);
  throw MemoryError(text.data());
}

}  // namespace

void FreeAligned::operator()(void* memory) const {
  ::operator delete(memory, std::align_val_t(alignment));
}

AlignedMemory allocate(int64_t count, int64_t item_bytes) {
  const double wanted = static_cast<double>(count) * static_cast<double>(item_bytes);
  if (wanted > kImpossibleBytes) refuse(wanted);
  const auto bytes = static_cast<size_t>(count * item_bytes);
  const bool large = bytes >= 2 * kHugePageBytes;
  const size_t alignment = large ? kHugePageBytes : kCacheLineBytes;
  void* memory = ::operator new(bytes, std::align_val_t(alignment), std::nothrow);
  if (memory == nullptr) refuse(wanted);
#if defined(MADV_HUGEPAGE)
  // First touch is several times faster on huge pages. It is only advice, so it may fail.
  if (large) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return {memory, FreeAligned{alignment}};
}

}  // namespace oarlock
