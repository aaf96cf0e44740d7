#include "core/pattern/key_sorter.h"

#include <algorithm>
#include <bit>

namespace oarlock {
namespace {

// Comparison sorts mispredict at every level. A bitmap wins until it is this empty.
constexpr size_t kBitmapWordsPerKey = 8;

bool rises(std::span<const int32_t> keys) {
  int falls = 0;
  for (size_t i = 1; i < keys.size(); ++i) {
    falls |= static_cast<int>(keys[i] <= keys[i - 1]);
  }
  return falls == 0;
}

}  // namespace

std::span<int32_t> KeySorter::sort_unique(std::span<int32_t> keys) {
  if (rises(keys)) return keys;

  int32_t lowest = keys[0];
  int32_t highest = keys[0];
  for (const int32_t key : keys) {
    lowest = std::min(lowest, key);
    highest = std::max(highest, key);
  }
  const size_t words = (highest - lowest) / 64 + 1;
  if (words > kBitmapWordsPerKey * keys.size()) {
    std::sort(keys.begin(), keys.end());
    return keys.first(std::unique(keys.begin(), keys.end()) - keys.begin());
  }

  bitmap_.assign(words, 0);
  for (const int32_t key : keys) {
    const auto place = static_cast<uint32_t>(key - lowest);
    bitmap_[place / 64] |= uint64_t{1} << (place % 64);
  }
  size_t count = 0;
  for (size_t word = 0; word < words; ++word) {
    for (uint64_t bits = bitmap_[word]; bits != 0; bits &= bits - 1) {
      keys[count++] = lowest + static_cast<int32_t>(word * 64) + std::countr_zero(bits);
    }
  }
  return keys.first(count);
}

}  // namespace oarlock
