// The soft cap, the biases and dropout, a pair at a time.
#pragma once

#include "backends/gpu/attention/job.h"
#include "backends/gpu/attention/softmax.h"

namespace oarlock::gpu::attention {

using oarlock::attention::Draws;

/// The place in the bias of a pair that the pattern has.
OARLOCK_DEVICE int64_t search_place(const Places& places, int64_t row, int32_t key) {
  int64_t first = places.offsets[row];
  for (int64_t count = places.offsets[row + 1] - first; count > 1; count -= count / 2) {
    if (places.runs[first + count / 2].start <= key) first += count / 2;
  }
  const KeyRun run = places.runs[first];
  const int32_t gap = key - run.start;
  return places.pairs_before[first] + (run.step == 1 ? gap : gap / run.step);
}

inline __device__ __noinline__ int64_t find_place(Places places, int64_t row, int32_t key) {
  return search_place(places, row, key);
}

template <class Sum>
__device__ __noinline__ Sum bend_of(Sum score, Sum cap) {
  return std::tanh(score / cap);
}

/// Near the cap, 1 - bend² would cancel.
template <class Sum>
__device__ __noinline__ Sum slope_of(Sum score, Sum cap) {
  const Sum decay = std::exp(-2 * (larger(score, -score) / cap));
  return 4 * decay / ((1 + decay) * (1 + decay));
}

/// For one head of q. Its pairs are given as a pass sees them, and must be the pattern's.
template <class T, Pass kPass>
class Adjuster {
 public:
  using Sum = SumOf<T>;

  OARLOCK_DEVICE Adjuster(const Job<T>& job, Head head) : job_(job), head_(head) {
    if (settings().least_kept > 0) draws_ = Draws(*settings().seed, head.batch);
  }

  [[nodiscard]] OARLOCK_DEVICE Sum adjusted(Sum score, int32_t row, int32_t column) const {
    adjust(score, row, column);
    return score;
  }

  [[nodiscard]] OARLOCK_DEVICE bool drops(int32_t row, int32_t column) const {
    if (settings().least_kept == 0) return false;
    Head head = head_;
    int32_t query = kPass == Pass::kKeys ? column : row;
    job_.unjoin(head, query);
    return draws_.draw(draws_.query_word(head.index, query), kPass == Pass::kKeys ? row : column) <
           settings().least_kept;
  }

  /// As the plain `differentiate`, but the weight is 0 if it is dropped. Of the lanes that share a
  /// pair, one `writes` the bias's gradient.
  template <class Known>
  OARLOCK_DEVICE void differentiate(Sum& score, Sum& gradient, Known query, int32_t row,
                                    int32_t column, bool writes) const {
    const auto [slope, place] = adjust(score, row, column);
    const Sum kept = drops(row, column) ? 0 : 1;
    gradient *= kept * settings().gain;
    attention::differentiate(score, gradient, query);
    if (kPass == Pass::kQueries && writes && settings().dscores != nullptr) {
      settings().dscores[job_.place_of(head_, 0, settings().pairs) + place] = gradient;
    }
    gradient *= slope;
    score *= kept;
  }

 private:
  struct Found {
    Sum slope = 1;
    int64_t place = 0;
  };

  [[nodiscard]] OARLOCK_DEVICE const Adjustments<T>& settings() const { return job_.adjustments; }

  OARLOCK_DEVICE Found adjust(Sum& score, int32_t row, int32_t column) const {
    Found found;
    if (const Sum cap = settings().softcap; cap > 0) {
      if constexpr (kPass != Pass::kForward) found.slope = slope_of(score, cap);
      score = cap * bend_of(score, cap);
    }
    if (const Matrices<T>& bias = settings().bias; bias.data != nullptr) {
      found.place =
          find_place(job_.pattern, job_.line_of(head_, kPass == Pass::kKeys ? column : row),
                     kPass == Pass::kKeys ? row : column);
      score += widen(bias.start(head_)[found.place * bias.row_stride]);
    }
    if (const Table<Sum>& table = settings().table; table.values != nullptr) {
      score += table.of(
          head_)[kPass == Pass::kKeys ? table.entry_of(column, row) : table.entry_of(row, column)];
    }
    return found;
  }

  const Job<T>& job_;
  Head head_;
  Draws draws_;
};

}  // namespace oarlock::gpu::attention
