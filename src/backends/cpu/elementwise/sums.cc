// Undoing broadcasting: sums in double or in 64-bit integers, in an order that does not depend on
// the threads.
#include <cstring>
#include <vector>

#include "backends/cpu/elementwise/stretches.h"
#include "backends/cpu/elementwise/traversals.h"
#include "base/memory.h"
#include "core/layout.h"
#include "core/sparse/formats.h"

namespace oarlock::cpu::elementwise {
namespace {

constexpr int64_t kSummedAtOnce = 1024;
/// How many rounds of that make one task, whose sums are then summed in turn.
constexpr int64_t kRoundsPerPart = 64;
constexpr int64_t kMostColumnParts = 16;

DType summing_type(DType dtype) {
  if (!is_inexact(dtype)) return kInt64;
  return is_complex(dtype) ? kComplex128 : kFloat64;
}

Elements reshaped(const Elements& row_major, const Dims& shape) {
  return row_major.with_layout(shape, row_major_strides(shape));
}

/// Sums row-major terms of [outer, count, inner] over their middle axis.
Elements sum_middle(const ElementwiseKernels& kernels, const Elements& terms, int64_t outer,
                    int64_t count, int64_t inner) {
  const DType dtype = summing_type(terms.dtype());
  if (outer * count * inner == 0) return zeros(dtype, {outer, inner});
  const int64_t columns = std::min(inner, kSummedAtOnce);
  const int64_t at_once = std::min(kSummedAtOnce / columns, count);
  const int64_t parts = ceil_div(count, at_once * kRoundsPerPart);
  const int64_t across = ceil_div(inner, columns);
  const Tensor sums(dtype, {outer, parts, inner});
  const Combine add = kernels.combine(Operation::kAdd, dtype);
  const Strip all(terms.bytes(), terms.dtype());
  const int threads = threads_for(static_cast<double>(terms.size()));
  parallel_workers(outer * parts * across, threads, [&](TaskQueue& queue) {
    const Buffer<std::byte> running(kSummedAtOnce, dtype.bytes());
    const Buffer<std::byte> scratch(kSummedAtOnce, dtype.bytes());
    while (queue.take(kSummedAtOnce / (at_once * columns))) {
      const int64_t part = queue.task() / across;
      const int64_t column = queue.task() % across * columns;
      const int64_t width = std::min(columns, inner - column);
      const int64_t first = part % parts * at_once * kRoundsPerPart;
      const int64_t left = std::min(at_once * kRoundsPerPart, count - first);
      const Strip own = all.from((part / parts * count + first) * inner + column);
      int64_t lines = std::min(at_once, left);
      convert(own, lines * width, dtype, running.data());
      for (int64_t done = lines; done < left; done += lines) {
        const int64_t size = std::min(lines, left - done) * width;
        add(running.data(), {running.data()},
            {plain_or_converted(own.from(done * inner), size, dtype, scratch.data())}, size);
      }
      for (; lines > 1; lines -= lines / 2) {
        add(running.data(), {running.data()},
            {&running[(lines - lines / 2) * width * dtype.bytes()]}, lines / 2 * width);
      }
      std::memcpy(Strip(sums).from(part * inner + column).writable(), running.data(),
                  width * dtype.bytes());
    }
  });
  return parts == 1 ? Elements(sums) : sum_middle(kernels, sums, outer, parts, inner);
}

/// `shape` has the rank of the terms.
Elements sum_dense(const ElementwiseKernels& kernels, Elements terms, const Dims& shape) {
  Dims now = terms.shape();
  if (now == shape) return terms;
  if (!is_row_major(terms)) terms = converted(terms, terms.dtype());
  for (int axis = 0; axis < now.size(); ++axis) {
    int64_t count = 1;
    for (; axis < now.size() && shape[axis] == 1; ++axis) {
      count *= std::exchange(now[axis], 1);
    }
    if (count == 1) continue;
    terms = sum_middle(kernels, terms, element_count(now.slice(0, axis)), count,
                       element_count(now.slice(axis, now.size())));
  }
  return reshaped(terms, shape);
}

/// Calls `work` with the type of the sums. Integers are unsigned, so that they wrap.
template <class Work>
void visit_sums(DType dtype, Work work) {
  if (!is_inexact(dtype)) return work(uint64_t{});
  is_complex(dtype) ? work(std::complex<double>{}) : work(double{});
}

template <class T>
T sum_of(const T* terms, int count) {
  std::array<T, 4> sums{};
  int done = 0;
  for (; done + 4 <= count; done += 4) {
    for (int lane = 0; lane < 4; ++lane) {
      sums[lane] += terms[done + lane];
    }
  }
  for (; done < count; ++done) {
    sums[0] += terms[done];
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

Tensor sum_rows(const AnyArray& terms) {
  const sparse::Compressed pattern(terms);
  Tensor result(summing_type(terms.dtype()), {pattern.rows, 1});
  visit_sums(terms.dtype(), [&]<class T>(T) {
    T* sums = reinterpret_cast<T*>(result.bytes());
    // Each stretch's part of the row that goes on after it.
    std::vector<std::pair<int64_t, T>> carried(stretch_count(pattern));
    share_stretches(pattern, [&](StretchQueue& queue) {
      const Buffer<T> values(kStretch);
      const Buffer<int32_t> ends(kStretch + 1);
      while (queue.take()) {
        const Stretch& stretch = queue.stretch();
        convert(Strip(terms.values()).from(stretch.from.entry), stretch.count(), dtype_of<T>(),
                values.data());
        stretch.find_row_ends(pattern, ends.data());
        int first = 0;
        for (int row = 0; row < stretch.whole_rows(); first = ends[row++]) {
          sums[stretch.from.row + row] = sum_of(&values[first], ends[row] - first);
        }
        carried[queue.number()] = {stretch.to.row, sum_of(&values[first], stretch.count() - first)};
      }
    });
    for (const auto& [row, sum] : carried) {
      if (row < pattern.rows) sums[row] += sum;
    }
  });
  return result;
}

AnyArray sum_columns(const ElementwiseKernels& kernels, const AnyArray& terms) {
  const sparse::Compressed pattern(terms);
  const DType dtype = summing_type(terms.dtype());
  const Dims shape{1, pattern.columns};
  if (pattern.columns / 16 >= pattern.entries) {
    // In one row, the entries of a column are repeats, which sorting adds up.
    const AnyArray row(Storage::kRowSparse, terms.indices(), terms.indices(), terms.values(),
                       {pattern.columns});
    return sparse::with_rank(sparse::sorted(sparse::vector_as_csr(row), dtype), 2);
  }
  const int64_t parts = std::clamp<int64_t>(pattern.entries / (8 * (pattern.columns + kStretch)), 1,
                                            kMostColumnParts);
  const int64_t each = ceil_div(pattern.entries, parts);
  const Tensor partial = zeros(dtype, {parts, pattern.columns});
  visit_sums(dtype, [&]<class T>(T) {
    parallel_for(parts, threads_for(2 * static_cast<double>(pattern.entries)), [&](int64_t part) {
      const Buffer<T> values(kStretch);
      T* sums = reinterpret_cast<T*>(partial.bytes()) + part * pattern.columns;
      const int64_t end = std::min((part + 1) * each, pattern.entries);
      for (int64_t first = part * each; first < end; first += kStretch) {
        const int64_t count = std::min<int64_t>(kStretch, end - first);
        convert(Strip(terms.values()).from(first), count, dtype, values.data());
        pattern.indices.visit([&](const auto* columns) {
          for (int64_t entry = 0; entry < count; ++entry) {
            sums[columns[first + entry]] += values[entry];
          }
        });
      }
    });
  });
  return sum_dense(kernels, partial, shape);
}

/// `shape` has the rank of the terms.
AnyArray sum_within_rank(const ElementwiseKernels& kernels, const AnyArray& terms,
                         const Dims& shape) {
  if (terms.shape() == shape) return terms;
  if (!terms.is_sparse()) return sum_dense(kernels, terms.values(), shape);
  if (terms.storage() == Storage::kRowSparse) {
    if (shape[0] != terms.shape()[0]) return sum_dense(kernels, terms.values(), shape);
    const Dims stored = with_rows(shape, terms.indices().size());
    return {Storage::kRowSparse, terms.indices(), terms.indices(),
            sum_dense(kernels, terms.values(), stored), shape};
  }
  if (std::ranges::count(shape, 1) == shape.size()) {
    return sum_dense(kernels, terms.values(), {1}).with_layout(shape, shape);
  }
  if (terms.storage() == Storage::kCsc) {
    return sparse::transposed(
        sum_within_rank(kernels, sparse::transposed(terms), {shape[1], shape[0]}));
  }
  return shape[1] == 1 ? AnyArray(sum_rows(terms)) : sum_columns(kernels, terms);
}

}  // namespace

AnyArray sum_to(const ElementwiseKernels& kernels, const AnyArray& terms, const Dims& shape) {
  const int added = terms.shape().size() - shape.size();
  AnyArray sums = sum_within_rank(kernels, terms, padded(shape, terms.shape().size()));
  if (added == 0) return sums;
  if (sums.storage() == Storage::kRowSparse || (sums.is_sparse() && shape.size() == 0)) {
    sums = sparse::dense_from(sums);
  }
  if (sums.is_sparse()) {
    sums = sparse::as_csr(sums);
    return {Storage::kCsr, sums.offsets(), sums.indices(), sums.values(), shape};
  }
  const Dims& strides = sums.values().strides();
  return sums.values().with_layout(shape, strides.slice(added, strides.size()));
}

}  // namespace oarlock::cpu::elementwise
