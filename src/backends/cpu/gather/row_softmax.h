// Softmax over each row's entries, for each head.
//
// Each row's maximum, and then its total, is repeated for its entries. The rest is then one long
// loop, however short the rows are.
#pragma once

#include <algorithm>
#include <limits>

#include "backends/cpu/gather/micro_kernels.h"
#include "backends/cpu/simd_math.h"

OARLOCK_BEGIN_TARGET

/// A long sum is taken in parts of this many terms, so that its error stays small.
inline constexpr int64_t kTermsPerPart = 64;

/// `read(place, count)` gives that many values, and then zeros.
template <bool kIsMaximum, class T, class Read>
class RowReducer {
 public:
  OARLOCK_INLINE explicit RowReducer(const Read& read) : read_(read) {}

  /// With lanes along the entries. The result is in every lane.
  [[nodiscard]] OARLOCK_INLINE Vec<T> of_one_head(int64_t first, int64_t end) const {
    const int64_t whole = (end - first) / kLanes<T>;
    const auto rest = static_cast<int>((end - first) % kLanes<T>);
    Vec<T> last = read_(end - rest, rest);
    if constexpr (kIsMaximum) last = select_first(rest, last, start());
    const Vec<T> all = join(of_steps(first, whole, kLanes<T>, kLanes<T>), last);
    return kIsMaximum ? max_across(all) : sum_across(all);
  }

  [[nodiscard]] OARLOCK_INLINE Vec<T> of_steps(int64_t place, int64_t steps, int64_t step,
                                               int lanes) const {
    Vec<T> all = start();
    for (; steps > 0; steps -= kTermsPerPart) {
      Vec<T> part = start();
      for (int64_t left = std::min(steps, kTermsPerPart); left > 0; --left, place += step) {
        part = join(part, read_(place, lanes));
      }
      all = join(all, part);
    }
    return all;
  }

 private:
  /// Above -inf, so that a row of those gives zeros.
  OARLOCK_INLINE static Vec<T> start() {
    return splat(kIsMaximum ? std::numeric_limits<T>::lowest() : T{0});
  }
  OARLOCK_INLINE static Vec<T> join(Vec<T> one, Vec<T> other) {
    return kIsMaximum ? max(other, one) : one + other;
  }

  const Read& read_;
};

/// Writes `finish` of each row's result at its entries. A store that runs over is covered later.
template <bool kIsMaximum, class T, class Read, class Finish>
OARLOCK_INLINE void repeat_results(const gather::Stretch& stretch, int64_t heads, const Read& read,
                                   const Finish& finish, T* to) {
  const RowReducer<kIsMaximum, T, Read> reducer(read);
  const auto lanes = static_cast<int>(std::min<int64_t>(heads, kLanes<T>));
  for (int64_t row = 0; row < stretch.rows; ++row) {
    const int64_t first = stretch.starts[row];
    const int64_t end = stretch.starts[row + 1];
    if (heads == 1) {
      const Vec<T> result = finish(reducer.of_one_head(first, end));
      for (int64_t place = first; place < end; place += kLanes<T>) {
        store(to + place, result);
      }
      continue;
    }
    for (int64_t next = 0; next < heads; next += lanes) {
      const int64_t head = std::min(next, heads - lanes);
      const Vec<T> result =
          finish(reducer.of_steps(first * heads + head, end - first, heads, lanes));
      for (int64_t entry = first; entry < end; ++entry) {
        store(to + entry * heads + head, result);
      }
    }
  }
}

template <class T>
OARLOCK_INLINE Vec<T> load_some(const T* from, int count) {
  return count == kLanes<T> ? load(from) : load_first(from, count);
}

/// Sets `count` values to compute(place, lanes), a vector at a time.
template <class T, class Compute>
OARLOCK_INLINE void set_each(T* values, int64_t count, const Compute& compute) {
  int64_t place = 0;
  for (; place + kLanes<T> <= count; place += kLanes<T>) {
    store(values + place, compute(place, kLanes<T>));
  }
  const auto rest = static_cast<int>(count - place);
  if (rest > 0) store_first(values + place, compute(place, rest), rest);
}

template <class T>
void softmax(const gather::Stretch& stretch, int64_t heads, void* given, void* scratch) {
  constexpr int kAtOnce = 4;
  auto* values = static_cast<T*>(given);
  auto* of_rows = static_cast<T*>(scratch);
  const int64_t count = stretch.entries * heads;
  const auto read = [=](int64_t place, int lanes) { return load_some(values + place, lanes); };
  repeat_results<true>(
      stretch, heads, read, [&](Vec<T> top) { return top; }, of_rows);
  int64_t done = 0;
  for (; done + kAtOnce * kLanes<T> <= count; done += kAtOnce * kLanes<T>) {
    Vec<T> gaps[kAtOnce];
    OARLOCK_UNROLL
    for (int turn = 0; turn < kAtOnce; ++turn) {
      const int64_t place = done + turn * kLanes<T>;
      gaps[turn] = load(values + place) - load(of_rows + place);
    }
    exp_each(gaps);
    OARLOCK_UNROLL
    for (int turn = 0; turn < kAtOnce; ++turn) {
      store(values + done + turn * kLanes<T>, gaps[turn]);
    }
  }
  set_each(values + done, count - done, [=](int64_t place, int lanes) {
    return exp_nonpositive(read(done + place, lanes) - load_some(of_rows + done + place, lanes));
  });
  const auto inverse = [&](Vec<T> total) { return total == 0 ? total : 1 / total; };
  repeat_results<false>(stretch, heads, read, inverse, of_rows);
  set_each(values, count, [=](int64_t place, int lanes) {
    return read(place, lanes) * load_some(of_rows + place, lanes);
  });
}

template <class T>
void softmax_backward(const gather::Stretch& stretch, int64_t heads, const void* given_weights,
                      double factor, void* given, void* scratch) {
  const auto* weights = static_cast<const T*>(given_weights);
  auto* values = static_cast<T*>(given);
  auto* means = static_cast<T*>(scratch);
  const auto weighted = [=](int64_t place, int lanes) {
    return load_some(weights + place, lanes) * load_some(values + place, lanes);
  };
  repeat_results<false>(
      stretch, heads, weighted, [&](Vec<T> mean) { return mean; }, means);
  set_each(values, stretch.entries * heads, [=](int64_t place, int lanes) {
    const Vec<T> excess = load_some(values + place, lanes) - load_some(means + place, lanes);
    return load_some(weights + place, lanes) * excess * static_cast<T>(factor);
  });
}

OARLOCK_END_TARGET
