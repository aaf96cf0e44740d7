// A compressed array's entries, each with the element of a dense array at its cell.
#pragma once

#include <cstdint>

#include "backends/gpu/elementwise/arithmetic.h"
#include "backends/gpu/elementwise/arrays.h"

namespace oarlock::gpu::elementwise {

/// The line of one entry in so many is found beforehand, which leaves the others a short search.
inline constexpr int kLandmarkGap = 128;

struct Cell {
  int64_t row;
  int64_t column;
};

/// A dense matrix, as seen from some lines.
struct Across {
  Across(const Values& dense, const Array& array) : source(dense.source) {
    const Values matrix = broadcast(dense, padded(array.shape, 2));
    const bool by_columns = array.storage == Storage::kCsc;
    line_stride = matrix.steps[by_columns ? 1 : 0].offset;
    index_stride = matrix.steps[by_columns ? 0 : 1].offset;
  }

  /// A cell's row is its line.
  [[nodiscard]] OARLOCK_DEVICE int64_t place_of(const Cell& cell) const {
    return cell.row * line_stride + cell.column * index_stride;
  }

  Source source;
  int64_t line_stride;
  int64_t index_stride;
};

/// Gives the lines of neighbouring entries, which lie between two landmarks, in rising order.
template <class Index>
class LineFinder {
 public:
  OARLOCK_DEVICE LineFinder(const Index* offsets, const Index* landmarks, Index entry)
      : ends_(offsets + 1), line_(landmarks[0]), last_(landmarks[1]) {
    search(entry);
  }

  OARLOCK_DEVICE Index line_of(Index entry) {
    if (entry >= end_) end_ = ends_[++line_];
    if (entry >= end_) search(entry);
    return line_;
  }

 private:
  OARLOCK_DEVICE void search(Index entry) {
    line_ = first_to_fail(line_, last_, [&](Index line) { return ends_[line] <= entry; });
    end_ = ends_[line_];
  }

  const Index* ends_;
  Index line_;
  Index last_;
  Index end_;
};

/// A thread takes 16 bytes of entries, wherever lines end. It copies the pattern on the way, if
/// `copy` has room for one. Without landmarks, every line sees the same elements.
template <class T, class Index>
__global__ void combine_at_entries(Operation operation, Lines lines, const T* own, Across dense,
                                   const Index* landmarks, Lines copy, T* out) {
  constexpr int kCount = Pack<T>::kCount;
  const bool copies = copy.offsets.data != nullptr;
  const Index* offsets = lines.offsets.as<Index>();
  OARLOCK_ROLLED
  for (const uint64_t pack : items_of_thread(ceil_div(lines.entries, kCount))) {
    const auto first = static_cast<Index>(pack * kCount);
    const int count = at_most(Pack<T>::kCount, lines.entries - first);
    const auto indices = load_pack<Index, kCount>(lines.indices.as<Index>() + first, count);
    const Pack<T> x = operation == Operation::kSecond ? Pack<T>{} : load_pack(own + first, count);
    Index line[kCount] = {};
    if (landmarks != nullptr) {
      LineFinder<Index> finder(offsets, landmarks + pack * kCount / kLandmarkGap, first);
      OARLOCK_UNROLL
      for (int item = 0; item < kCount; ++item) {
        line[item] = finder.line_of(first + smaller(item, count - 1));
      }
    }
    // Past the last entry the index is 0, which the matrix has too.
    Pack<T> y;
    OARLOCK_UNROLL
    for (int item = 0; item < kCount; ++item) {
      y.items[item] =
          element_at<T>(dense.source.data, dense.place_of({line[item], indices.items[item]}));
    }
    if (copies) store_pack(copy.indices.as<Index>() + first, count, indices);
    store_pack(out + first, count, apply(operation, x, y));
  }
  OARLOCK_ROLLED
  for (const int64_t line : items_of_thread(copies ? lines.count + 1 : 0)) {
    copy.offsets.as<Index>()[line] = offsets[line];
  }
}

/// Both have the call's type. The lines of `out` are written too, unless it has none.
inline void keep_pattern(const Call& call, Operation operation, const Array& sparse,
                         const Across& dense, const Array& out) {
  const Lines lines = widened_if(call, out.lines.is_wide(), sparse.lines);
  Indices landmarks;
  if (dense.line_stride != 0 && lines.entries > 0) {
    const int64_t count = ceil_div(lines.entries, kLandmarkGap) + 1;
    landmarks = new_indices(call, count, lines.is_wide());
    call.for_each(count, [=] __device__(int64_t item) {
      landmarks.set(item, lines.line_of(item * kLandmarkGap));
    });
  }
  visit_type(call.dtype(), [&]<class T>(T) {
    const Grid grid =
        threads_for(std::max(ceil_div(lines.entries, Pack<T>::kCount), lines.count + 1));
    const auto launch = [&](auto kernel, const auto* marks) {
      call.launch(kernel, grid, operation, lines, static_cast<const T*>(sparse.data()), dense,
                  marks, out.lines, static_cast<T*>(out.data()));
    };
    lines.is_wide() ? launch(combine_at_entries<T, int64_t>, landmarks.as<int64_t>())
                    : launch(combine_at_entries<T, int32_t>, landmarks.as<int32_t>());
  });
}

}  // namespace oarlock::gpu::elementwise
