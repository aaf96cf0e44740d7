// A score for each entry, from its own row and the row that it names, and additive scores'
// gradients.
#pragma once

#include <algorithm>

#include "backends/cpu/gather/micro_kernels.h"
#include "backends/cpu/simd_math.h"
#include "base/memory.h"

OARLOCK_BEGIN_TARGET

/// Their sums across lanes share their shuffles.
inline constexpr int kScoredAtOnce = 4;

/// Adds the terms of a dot product. `read` takes a vector from the same columns of any row.
struct DotTerms {
  template <class T, class Read>
  OARLOCK_INLINE Vec<T> add(const T* own, const T* other, int64_t /*entry*/, int64_t /*head*/,
                            const Read& read, Vec<T> sums) const {
    return multiply_add(read(own), read(other), sums);
  }
};

template <class T, bool kIsMapped>
struct AdditiveTerms {
  template <class Read>
  OARLOCK_INLINE Vec<T> add(const T* own, const T* other, int64_t entry, int64_t head,
                            const Read& read, Vec<T> sums) const {
    Vec<T> both = read(own) + read(other);
    if constexpr (kIsMapped) both += read(mapped + entry * padded + head * width);
    return multiply_add(read(score_vector + head * width), both > 0 ? both : both * slope, sums);
  }

  const T* score_vector;
  T slope;
  const T* mapped;
  int64_t padded;
  int64_t width;
};

/// The entries from `first` on. Unless they share a row, the last may stand in for any past the
/// end.
template <bool kShareRow, class T, class Terms>
OARLOCK_INLINE void score_entries(const gather::Stretch& stretch, int64_t first,
                                  const gather::Rows& own, const gather::Rows& x,
                                  const Terms& terms, T factor, T* scores, gather::Write write) {
  constexpr int kPerLine = kCacheLineBytes / sizeof(T);
  // Wide rows are read one after another, which is what the processor's own prefetching follows.
  const bool is_wide = x.width >= int64_t{8} * kPerLine;
  const int ahead = is_wide ? kScoredAtOnce : gather::kAhead;
  int64_t entries[kScoredAtOnce];
  OARLOCK_UNROLL
  for (int turn = 0; turn < kScoredAtOnce; ++turn) {
    entries[turn] = kShareRow ? first + turn : std::min(first + turn, stretch.entries - 1);
  }
  for (int64_t head = 0; head < x.heads; ++head) {
    const T* owns[kScoredAtOnce];
    const T* others[kScoredAtOnce];
    const T* later[kScoredAtOnce];
    Vec<T> sums[kScoredAtOnce] = {};
    OARLOCK_UNROLL
    for (int turn = 0; turn < kScoredAtOnce; ++turn) {
      owns[turn] = own.at<const T>(stretch.own[entries[kShareRow ? 0 : turn]], head);
      others[turn] = x.at<const T>(stretch.others[entries[turn]], head);
      later[turn] = x.at<const T>(stretch.others[entries[turn] + ahead], head);
    }
    const auto add = [&](const auto& read) __attribute__((always_inline)) {
      OARLOCK_UNROLL
      for (int turn = 0; turn < kScoredAtOnce; ++turn) {
        sums[turn] = terms.add(owns[turn], others[turn], entries[turn], head, read, sums[turn]);
      }
    };
    const auto add_whole = [&](int64_t column) __attribute__((always_inline)) {
      add([column](const T* row) __attribute__((always_inline)) { return load(row + column); });
    };
    const auto expect = [&](int64_t column) __attribute__((always_inline)) {
      OARLOCK_UNROLL
      for (const T* row : later) {
        prefetch_line<Cache::kFirst>(row + column);
      }
    };
    int64_t column = 0;
    if (is_wide) {
      column = x.width - x.width % kPerLine;
      OARLOCK_UNROLL
      for (int turn = 0; turn < kScoredAtOnce; ++turn) {
        for (int64_t line = 0; line < column; line += kPerLine) {
          prefetch_line<Cache::kFirst>(later[turn] + line);
          OARLOCK_UNROLL
          for (int lane = 0; lane < kPerLine; lane += kLanes<T>) {
            const auto read = [&](const T* row) __attribute__((always_inline)) {
              return load(row + line + lane);
            };
            sums[turn] = terms.add(owns[turn], others[turn], entries[turn], head, read, sums[turn]);
          }
        }
      }
    }
    for (; column + kPerLine <= x.width; column += kPerLine) {
      expect(column);
      OARLOCK_UNROLL
      for (int lane = 0; lane < kPerLine; lane += kLanes<T>) {
        add_whole(column + lane);
      }
    }
    // A row that does not start on a cache line ends in one more.
    expect(x.width - 1);
    if (column < x.width) {
      for (; column + kLanes<T> <= x.width; column += kLanes<T>) {
        add_whole(column);
      }
      if (const auto rest = static_cast<int>(x.width - column); rest > 0) {
        add([=](const T* row)
                __attribute__((always_inline)) { return load_first(row + column, rest); });
      }
    }
    T four[kScoredAtOnce];
    store_four_sums(four, sums, factor, false);
    OARLOCK_UNROLL
    for (int turn = 0; turn < kScoredAtOnce; ++turn) {
      if (!kShareRow && first + turn == stretch.entries) break;
      T& score = scores[(first + turn) * x.heads + head];
      score = write == gather::Write::kAdd ? score + four[turn] : four[turn];
    }
  }
}

/// For one head of a vector or two, where a mispredicted branch costs more than the loads that a
/// shared row saves. Knowing those sizes, the compiler drops the loops.
template <class T, class Terms>
OARLOCK_NOINLINE void score_narrow(const gather::Stretch stretch, const gather::Rows own,
                                   gather::Rows x, const Terms terms, T factor, T* scores,
                                   gather::Write write) {
  x.heads = 1;
  x.width = std::min<int64_t>(x.width, int64_t{2} * kLanes<T>);
  for (int64_t first = 0; first < stretch.entries; first += kScoredAtOnce) {
    score_entries<false>(stretch, first, own, x, terms, factor, scores, write);
  }
}

template <class T, class Terms>
OARLOCK_NOINLINE void score_stretch(const gather::Stretch stretch, const gather::Rows own,
                                    const gather::Rows x, const Terms terms, T factor, T* scores,
                                    gather::Write write) {
  if (x.heads == 1 && x.width <= 2 * kLanes<T>) {
    return score_narrow(stretch, own, x, terms, factor, scores, write);
  }
  for (int64_t first = 0; first < stretch.entries; first += kScoredAtOnce) {
    const int64_t last = first + kScoredAtOnce - 1;
    if (last < stretch.entries && stretch.own[first] == stretch.own[last]) {
      score_entries<true>(stretch, first, own, x, terms, factor, scores, write);
    } else {
      score_entries<false>(stretch, first, own, x, terms, factor, scores, write);
    }
  }
}

template <class T>
void dots(const gather::Stretch& stretch, const gather::Rows& own, const gather::Rows& x,
          double factor, void* scores, gather::Write write) {
  score_stretch(stretch, own, x, DotTerms(), static_cast<T>(factor), static_cast<T*>(scores),
                write);
}

template <class T>
void additive_scores(const gather::Stretch& stretch, const gather::Rows& own, const gather::Rows& x,
                     const gather::Additive& additive, double factor, void* scores) {
  const auto run = [&](auto is_mapped) {
    const AdditiveTerms<T, is_mapped> terms{
        static_cast<const T*>(additive.score_vector), static_cast<T>(additive.negative_slope),
        static_cast<const T*>(additive.mapped), additive.padded, x.width};
    score_stretch(stretch, own, x, terms, static_cast<T>(factor), static_cast<T*>(scores),
                  gather::Write::kSet);
  };
  additive.mapped != nullptr ? run(std::true_type()) : run(std::false_type());
}

/// Gives each column its head's number. A store that runs over is covered by the next ones.
template <class T>
OARLOCK_INLINE void repeat_along_heads(const T* numbers, int64_t entries, int64_t heads,
                                       int64_t width, int64_t padded, T* to) {
  for (int64_t entry = 0; entry < entries; ++entry, to += padded) {
    for (int64_t head = 0; head < heads; ++head) {
      const Vec<T> copies = splat(*numbers++);
      for (int64_t column = 0; column < width; column += kLanes<T>) {
        store(to + head * width + column, copies);
      }
    }
  }
}

/// All the heads are one row here, so that even heads of one number fill vectors.
template <bool kIsMapped, bool kHasVector, class T>
OARLOCK_NOINLINE void add_terms(const gather::Stretch stretch, const gather::Rows own,
                                const gather::Rows x, const gather::Additive additive,
                                const T* dscores, T* sums, T* dscore_vector) {
  const int64_t width = x.heads * x.width;
  const auto slope = static_cast<T>(additive.negative_slope);
  const auto* score_vector = static_cast<const T*>(additive.score_vector);
  auto* mapped = static_cast<T*>(additive.mapped);
  for (int64_t entry = 0; entry < stretch.entries; ++entry) {
    const T* own_row = own.at<const T>(stretch.own[entry]);
    const T* other_row = x.at<const T>(stretch.others[entry]);
    const T* later = x.at<const T>(stretch.others[entry + gather::kAhead]);
    T* row_sums = sums + stretch.own[entry] * additive.padded;
    const int64_t start = entry * additive.padded;
    const auto add = [&](int64_t column, const auto& read) __attribute__((always_inline)) {
      prefetch_line<Cache::kFirst>(later + column);
      Vec<T> both = read(own_row + column) + read(other_row + column);
      if constexpr (kIsMapped) both += load(mapped + start + column);
      const Vec<T> dscore = load(dscores + start + column);
      const Vec<T> term = both > 0 ? dscore : dscore * slope;
      store(row_sums + column, load(row_sums + column) + term);
      if constexpr (kHasVector) {
        store(dscore_vector + column, multiply_add(term, both, load(dscore_vector + column)));
      }
      if constexpr (kIsMapped) store(mapped + start + column, term * read(score_vector + column));
    };
    int64_t column = 0;
    for (; column + kLanes<T> <= width; column += kLanes<T>) {
      add(
          column, [&](const T* from) __attribute__((always_inline)) { return load(from); });
    }
    if (const auto rest = static_cast<int>(width - column); rest > 0) {
      add(
          column, [rest](const T* from)
                      __attribute__((always_inline)) { return load_first(from, rest); });
    }
  }
}

template <class T>
void additive_terms(const gather::Stretch& stretch, const gather::Rows& own, const gather::Rows& x,
                    const gather::Additive& additive, const void* dscores, void* sums,
                    void* dscore_vector, void* scratch) {
  auto* repeated = static_cast<T*>(scratch);
  repeat_along_heads(static_cast<const T*>(dscores), stretch.entries, x.heads, x.width,
                     additive.padded, repeated);
  const bool has_vector = dscore_vector != nullptr;
  const auto add = additive.mapped != nullptr
                       ? (has_vector ? add_terms<true, true, T> : add_terms<true, false, T>)
                       : (has_vector ? add_terms<false, true, T> : add_terms<false, false, T>);
  add(stretch, own, x, additive, repeated, static_cast<T*>(sums), static_cast<T*>(dscore_vector));
}

OARLOCK_END_TARGET
