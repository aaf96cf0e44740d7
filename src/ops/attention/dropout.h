// Which pairs dropout keeps: a function of (seed, batch, head, query, key), for every back end.
//
// Each query and each key gets a word, and a pair's draw comes from their sum. So a kernel has one
// round of 32-bit mixing to do for each pair.
#pragma once

#include <cstdint>

#include "ops/attention/any_device.h"

namespace oarlock::attention {

/// MurmurHash3's last step, for a uint32_t or a vector of them. It is one to one.
template <class Words>
OARLOCK_ON_ANY_DEVICE void scramble(Words& bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6bU;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35U;
  bits ^= bits >> 16;
}

/// Number `index` of SplitMix64's sequence from this state.
OARLOCK_ON_ANY_DEVICE uint64_t split_mix(uint64_t state, int64_t index) {
  state += (static_cast<uint64_t>(index) + 1) * 0x9e3779b97f4a7c15U;
  state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9U;
  state = (state ^ state >> 27) * 0x94d049bb133111ebU;
  return state ^ state >> 31;
}

/// The draws of one batch item.
class Draws {
 public:
  Draws() = default;
  OARLOCK_ON_ANY_DEVICE Draws(uint64_t seed, int64_t batch)
      : state_(split_mix(split_mix(seed, 0), batch)) {}

  [[nodiscard]] OARLOCK_ON_ANY_DEVICE uint32_t query_word(int64_t head, int32_t query) const {
    uint32_t word = static_cast<uint32_t>(split_mix(state_, head)) ^ static_cast<uint32_t>(query);
    scramble(word);
    return word;
  }

  template <class Words>
  OARLOCK_ON_ANY_DEVICE void make_key_words(Words& keys) const {
    keys ^= static_cast<uint32_t>(state_);
    scramble(keys);
  }

  [[nodiscard]] OARLOCK_ON_ANY_DEVICE uint32_t draw(uint32_t query_word, int32_t key) const {
    auto word = static_cast<uint32_t>(key);
    make_key_words(word);
    word += query_word;
    scramble(word);
    return word;
  }

 private:
  uint64_t state_ = 0;
};

struct Dropout {
  Dropout() = default;
  explicit Dropout(double chance)
      : least_kept(chance < 1 ? static_cast<uint32_t>(chance * 0x1p32) : UINT32_MAX),
        gain(chance < 1 ? 1 / (1 - chance) : 0) {}

  [[nodiscard]] OARLOCK_ON_ANY_DEVICE bool is_on() const { return least_kept > 0; }

  /// A pair whose draw is below this is dropped.
  uint32_t least_kept = 0;
  /// What multiplies the weights of the others.
  double gain = 1;
};

}  // namespace oarlock::attention
