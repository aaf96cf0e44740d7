// One functor for each operation, on vectors of any of the six types.
#pragma once

#include <array>
#include <complex>
#include <cstring>

#include "backends/cpu/elementwise/micro_kernels.h"
#include "backends/cpu/simd_bits.h"

OARLOCK_BEGIN_TARGET

using elementwise::Operation;

// A complex number takes two lanes, with its real part first.
struct RealParts {
  static constexpr size_t from(size_t lane, size_t /*lanes*/) { return lane & ~size_t{1}; }
};
struct ImaginaryParts {
  static constexpr size_t from(size_t lane, size_t /*lanes*/) { return lane | 1; }
};
/// Of a and b: (a.imag, b.real). So of z and -z, that is z / i.
struct Turned {
  static constexpr size_t from(size_t lane, size_t lanes) {
    return lane % 2 == 0 ? lane + 1 : lanes + lane - 1;
  }
};

template <class V>
OARLOCK_INLINE V complex_product(V x, V y) {
  return x * shuffle<RealParts>(y, y) - shuffle<Turned>(x, -x) * shuffle<ImaginaryParts>(y, y);
}

/// Smith's method, which squares nothing and so overflows no sooner than the answer.
template <class V>
OARLOCK_INLINE V complex_quotient(V x, V y) {
  const V real = shuffle<RealParts>(y, y);
  const V imaginary = shuffle<ImaginaryParts>(y, y);
  const V turned = shuffle<Turned>(x, -x);
  const auto mostly_real = absolute(real) >= absolute(imaginary);
  const V large = mostly_real ? real : imaginary;
  const V small = mostly_real ? imaginary : real;
  const V ratio = small / large;
  const V above = (mostly_real ? x : turned) + (mostly_real ? turned : x) * ratio;
  const auto is_zero = mostly_real & (real == 0);
  return (is_zero ? x : above) / (is_zero ? V{} : large + small * ratio);
}

/// Any T travels in floats as wide as its parts.
template <class T>
using CarrierOf = std::conditional_t<real_type(dtype_of<T>()).bits == 32, float, double>;

template <Operation kOperation, class V>
OARLOCK_INLINE V operate(V x, V y) {
  if constexpr (kOperation == Operation::kAdd) return x + y;
  if constexpr (kOperation == Operation::kSubtract) return x - y;
  if constexpr (kOperation == Operation::kMultiply) return x * y;
  if constexpr (kOperation == Operation::kDivide) return x / y;
  if constexpr (kOperation == Operation::kEither) return x | y;
  return x;
}

template <Operation kOperation, class T, class V>
OARLOCK_INLINE V operate_as(V x, V y) {
  constexpr bool kIsComplex = is_complex(dtype_of<T>());
  if constexpr (std::is_integral_v<T>) {
    return V(operate<kOperation>(WordsOf<V>(x), WordsOf<V>(y)));
  } else if constexpr (kIsComplex && kOperation == Operation::kMultiply) {
    return complex_product(x, y);
  } else if constexpr (kIsComplex && kOperation == Operation::kDivide) {
    return complex_quotient(x, y);
  } else {
    return operate<kOperation>(x, y);
  }
}

/// A vector full of one number, bit for bit.
template <class T>
OARLOCK_INLINE auto repeated(const T* number) {
  using V = Vec<CarrierOf<T>>;
  using Word = typename VectorTraits<Lane<V>>::Word;
  std::array<Word, sizeof(T) / sizeof(Word)> parts;
  std::memcpy(parts.data(), number, sizeof(T));
  const WordsOf<V> none{};
  if constexpr (parts.size() == 1)
    return V(none + parts[0]);
  else
    return V((lane_numbers<V>() & 1) == 0 ? none + parts[0] : none + parts[1]);
}

/// The processor's own prefetching starts late, and stops at every page.
OARLOCK_INLINE void prefetch_beyond(const void* place) {
  constexpr int kAheadBytes = 2048;
  __builtin_prefetch(static_cast<const std::byte*>(place) + kAheadBytes);
}

/// Gives one vector after another, of an operand of either kind.
template <class T>
class VectorFeed {
 public:
  using Real = CarrierOf<T>;

  OARLOCK_INLINE explicit VectorFeed(elementwise::Numbers numbers)
      : next_(static_cast<const Real*>(numbers.data)), step_(numbers.repeats ? 0 : kLanes<Real>) {
    if (!numbers.repeats) return;
    store(repeated_, repeated(static_cast<const T*>(numbers.data)));
    next_ = repeated_;
  }

  OARLOCK_INLINE Vec<Real> take() {
    prefetch_beyond(next_);
    return load(std::exchange(next_, next_ + step_));
  }
  [[nodiscard]] OARLOCK_INLINE Vec<Real> last(int lanes) const { return load_first(next_, lanes); }

 private:
  const Real* next_;
  int64_t step_;
  Real repeated_[kLanes<Real>];
};

template <Operation kOperation, class T>
void combine(void* out, elementwise::Numbers x, elementwise::Numbers y, int64_t count) {
  using Real = CarrierOf<T>;
  if (count == 0) return;
  VectorFeed<T> first(x);
  VectorFeed<T> second(y);
  Real* to = static_cast<Real*>(out);
  int64_t left = count * kPartsOf<T>;
  for (; left >= kLanes<Real>; left -= kLanes<Real>, to += kLanes<Real>) {
    prefetch_beyond(to);
    store(to, operate_as<kOperation, T>(first.take(), second.take()));
  }
  const auto rest = static_cast<int>(left);
  if (rest > 0)
    store_first(to, operate_as<kOperation, T>(first.last(rest), second.last(rest)), rest);
}

/// Gives an operand's items for one vector of a union after another.
template <class T>
class ShareFeed {
 public:
  static constexpr int kWords = dtype_of<T>().bits / 32;
  static constexpr int kItems = kLanes<int32_t> / kWords;

  OARLOCK_INLINE explicit ShareFeed(const void* items)
      : next_(static_cast<const int32_t*>(items)) {}

  OARLOCK_INLINE auto take(uint64_t present) {
    const uint32_t bits = static_cast<uint32_t>(present) & ((1U << kItems) - 1);
    prefetch_beyond(next_);
    const Ints items = expand<kWords>(load(next_), bits);
    next_ += int64_t{__builtin_popcount(bits)} * kWords;
    return Vec<CarrierOf<T>>(items);
  }

 private:
  const int32_t* next_;
};

template <Operation kOperation, class T>
void unite(void* out, elementwise::Share x, elementwise::Share y, int64_t count) {
  using Real = CarrierOf<T>;
  constexpr int kItems = ShareFeed<T>::kItems;
  ShareFeed<T> first(x.items);
  ShareFeed<T> second(y.items);
  Real last[64 * kPartsOf<T>];
  T* next = static_cast<T*>(out);
  for (int64_t word = 0; count > 0; ++word) {
    uint64_t has_x = x.words[word].bits;
    uint64_t has_y = y.words[word].bits;
    // A word writes 64 items whatever its length, so the last ones go by way of scratch.
    Real* to = count >= 64 ? reinterpret_cast<Real*>(next) : last;
#pragma GCC unroll 4
    for (int item = 0; item < 64; item += kItems, has_x >>= kItems, has_y >>= kItems) {
      prefetch_beyond(to);
      store(to, operate_as<kOperation, T>(first.take(has_x), second.take(has_y)));
      to += kLanes<Real>;
    }
    const int length = x.words[word].length;
    if (count < 64) std::memcpy(static_cast<void*>(next), last, length * sizeof(T));
    next += length;
    count -= length;
  }
}

OARLOCK_END_TARGET
