// Putting a sparse array's entries in order.
#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <span>
#include <vector>

#include "base/arithmetic.h"
#include "base/memory.h"
#include "base/parallel.h"
#include "core/layout.h"
#include "core/sparse/formats.h"
#include "core/sparse/indices.h"

namespace oarlock::sparse {
namespace {

constexpr int64_t kSortedPerTask = 1 << 13;
constexpr double kCyclesToSortOne = 20;

/// Finds the stable order of indices, without comparison sorts' mispredicted branches.
class Sorter {
 public:
  /// Writes the places from `first` up to `end` to `order`, by rising index.
  template <class Index>
  void sort(const Index* indices, int64_t first, int64_t end, int64_t* order) {
    const int64_t count = end - first;
    if (count > kMostByRank) return sort_by_digits(indices, first, count, order);
    const Index* keys = indices + first;
    for (int own = 0; own < count; ++own) {
      int rank = 0;
      for (int other = 0; other < count; ++other) {
        rank += static_cast<int>(keys[other] < keys[own]) |
                (static_cast<int>(keys[other] == keys[own]) & static_cast<int>(other < own));
      }
      order[rank] = first + own;
    }
  }

 private:
  static constexpr int kMostByRank = 24;
  static constexpr int kMostDigitBits = 11;

  template <class Index>
  void sort_by_digits(const Index* indices, int64_t first, int64_t count, int64_t* order) {
    Index lowest = indices[first];
    Index highest = lowest;
    for (const Index index : std::span(indices + first, count)) {
      lowest = std::min(lowest, index);
      highest = std::max(highest, index);
    }
    const auto width = [](int64_t value) {
      return static_cast<int>(std::bit_width(static_cast<uint64_t>(value)));
    };
    // More buckets than entries would cost more to count than they save.
    const int bits = std::max(width(highest - lowest), 1);
    const int passes = ceil_div(bits, std::min(width(count), kMostDigitBits));
    const int digit_bits = ceil_div(bits, passes);
    spare_.resize(std::max<size_t>(spare_.size(), count));
    int64_t* from = passes % 2 == 0 ? order : spare_.data();
    int64_t* to = passes % 2 == 0 ? spare_.data() : order;
    std::iota(from, from + count, first);
    for (int shift = 0; shift < passes * digit_bits; shift += digit_bits) {
      const auto digit = [=](int64_t place) {
        return (indices[place] - lowest) >> shift & ((1 << digit_bits) - 1);
      };
      starts_.assign(size_t{1} << digit_bits, 0);
      int64_t* starts = starts_.data();
      for (int64_t place = first; place < first + count; ++place) {
        ++starts[digit(place)];
      }
      std::exclusive_scan(starts_.begin(), starts_.end(), starts_.begin(), int64_t{0});
      for (const int64_t place : std::span(from, count)) {
        to[starts[digit(place)]++] = place;
      }
      std::swap(from, to);
    }
  }

  std::vector<int64_t> spare_;
  std::vector<int64_t> starts_;
};

/// The sorted entries of a compressed array. Each task's start where its unsorted ones do.
template <class Index>
struct SortedRows {
  /// Sorts the rows from `first` up to `end`, and adds up their repeats.
  void sort(int64_t first, int64_t end, Sorter& sorter, std::vector<int64_t>& order) const {
    const int64_t start = pattern.offsets[first];
    const int64_t count = pattern.offsets[end] - start;
    order.resize(std::max<size_t>(order.size(), count));
    pattern.indices.visit([&](const auto* unsorted) {
      for (int64_t row = first; row < end; ++row) {
        const int64_t entry = pattern.offsets[row];
        sorter.sort(unsorted, entry, pattern.offsets[row + 1], order.data() + entry - start);
      }
    });
    convert_at(pattern.indices.strip(), order.data(), count, dtype_of<Index>(), indices + start);
    convert_at(given, order.data(), count, dtype, values + start * dtype.bytes());
    visit_item(dtype, [&]<class T>(T) { add_repeats(first, end, reinterpret_cast<T*>(values)); });
  }

  template <class T>
  void add_repeats(int64_t first, int64_t end, T* items) const {
    int64_t kept = pattern.offsets[first];
    for (int64_t row = first; row < end; ++row) {
      const int64_t start = kept;
      Index before = -1;
      for (int64_t entry = pattern.offsets[row], last = pattern.offsets[row + 1]; entry < last;
           ++entry) {
        if (indices[entry] == before) {
          add_to(items + kept - 1, items + entry, 1, dtype);
          continue;
        }
        before = indices[kept] = indices[entry];
        items[kept++] = items[entry];
      }
      lengths[row] = static_cast<Index>(kept - start);
    }
  }

  Compressed pattern;
  Strip given;
  DType dtype;
  Index* lengths;
  Index* indices;
  std::byte* values;
};

template <class Index>
AnyArray sorted_compressed(const AnyArray& array, DType dtype) {
  const Compressed pattern(array);
  const Tensor offsets(dtype_of<Index>(), {pattern.rows + 1});
  const Tensor indices(dtype_of<Index>(), {pattern.entries});
  const Tensor values(dtype, {pattern.entries});
  Index* ends = offsets.data<Index>();
  const SortedRows<Index> rows{pattern,  Strip(array.values()), dtype,
                               ends + 1, indices.data<Index>(), values.bytes()};
  const int64_t work = pattern.weight(pattern.rows);
  const int64_t tasks = ceil_div(work, kSortedPerTask);
  const auto first_row = [&](int64_t task) { return cut_at(pattern, task * kSortedPerTask).row; };
  const int threads = threads_for(kCyclesToSortOne * static_cast<double>(work));
  parallel_workers(tasks, threads, [&](TaskQueue& queue) {
    Sorter sorter;
    std::vector<int64_t> order;
    while (queue.take()) {
      rows.sort(first_row(queue.task()), first_row(queue.task() + 1), sorter, order);
    }
  });

  ends[0] = 0;
  std::partial_sum(ends, ends + pattern.rows + 1, ends);
  const int64_t entries = ends[pattern.rows];
  for (int64_t task = 0; entries < pattern.entries && task < tasks; ++task) {
    const int64_t first = first_row(task);
    for (const Tensor* part : {&indices, &values}) {
      const int64_t bytes = part->dtype().bytes();
      std::memmove(part->bytes() + ends[first] * bytes,
                   part->bytes() + pattern.offsets[first] * bytes,
                   (ends[first_row(task + 1)] - ends[first]) * bytes);
    }
  }
  const auto kept = [entries](const Elements& all) { return all.with_layout({entries}, {1}); };
  return {array.storage(), offsets, kept(indices), kept(values), array.shape()};
}

AnyArray sorted_row_sparse(const AnyArray& array, DType dtype) {
  const Indices rows(array.indices());
  const int64_t count = array.indices().size();
  const Buffer<int64_t> order(count);
  rows.visit([&](const auto* unsorted) { Sorter().sort(unsorted, 0, count, order.data()); });
  std::vector<int64_t> starts;
  std::vector<int64_t> firsts;
  for (int64_t place = 0; place < count; ++place) {
    if (place > 0 && rows[order[place]] == rows[order[place - 1]]) continue;
    starts.push_back(place);
    firsts.push_back(order[place]);
  }
  starts.push_back(count);

  const int64_t unique = std::ssize(firsts);
  const Tensor indices(array.indices().dtype(), {unique});
  convert_at(rows.strip(), firsts.data(), unique, indices.dtype(), indices.bytes());
  const Tensor values(dtype, with_rows(array.shape(), unique));
  const Elements given = as_matrix(array.values());
  const int64_t width = given.shape()[1];
  const auto line = [&](int64_t place) { return matrix_row(given, order[place]); };
  const int threads = threads_for(static_cast<double>(given.size() + 20 * count));
  parallel_workers(width > 0 ? unique : 0, threads, [&](TaskQueue& queue) {
    const Buffer<std::byte> scratch(width, dtype.bytes());
    while (queue.take(ceil_div(kSortedPerTask, width))) {
      std::byte* sums = values.bytes() + queue.task() * width * dtype.bytes();
      convert(line(starts[queue.task()]), width, dtype, sums);
      for (int64_t place = starts[queue.task()] + 1; place < starts[queue.task() + 1]; ++place) {
        add_to(sums, plain_or_converted(line(place), width, dtype, scratch.data()), width, dtype);
      }
    }
  });
  return {Storage::kRowSparse, indices, indices, values, array.shape()};
}

}  // namespace

AnyArray sorted(const AnyArray& array, DType dtype) {
  if (array.storage() == Storage::kRowSparse) return sorted_row_sparse(array, dtype);
  if (index_type(array) == kInt32) return sorted_compressed<int32_t>(array, dtype);
  return sorted_compressed<int64_t>(array, dtype);
}

}  // namespace oarlock::sparse
