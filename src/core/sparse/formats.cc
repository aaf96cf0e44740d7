#include "core/sparse/formats.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/memory.h"
#include "base/message.h"
#include "base/parallel.h"
#include "core/layout.h"
#include "core/sparse/indices.h"

namespace oarlock::sparse {
namespace {

constexpr double kCyclesToPlaceOne = 10;

/// A new CSR array, for `fill(offsets, columns, values)` to write through typed pointers.
template <class Fill>
AnyArray make_csr(const Dims& shape, int64_t entries, DType index_model, DType dtype, Fill fill) {
  AnyArray csr = new_csr(shape, entries, index_model, dtype);
  const Tensor& offsets = *csr.offsets().owner();
  const Tensor& columns = *csr.indices().owner();
  visit_item(dtype, [&]<class T>(T) {
    T* items = reinterpret_cast<T*>(csr.values().owner()->bytes());
    if (offsets.dtype() == kInt32) {
      return fill(offsets.data<int32_t>(), columns.data<int32_t>(), items);
    }
    fill(offsets.data<int64_t>(), columns.data<int64_t>(), items);
  });
  return csr;
}

/// A stable counting sort of entries by their row. `columns_from(first)` gives a function that
/// returns the column of each entry from there on, when called for them in turn.
template <class ColumnsFrom>
AnyArray sort_by_row(const Indices& rows, const TensorView& given, const Dims& shape,
                     DType index_model, ColumnsFrom columns_from) {
  const int64_t entries = given.size();
  const int64_t height = shape[0];
  const int threads = threads_for(kCyclesToPlaceOne * static_cast<double>(entries));
  // Each part has a count for every row, which must not outweigh its entries.
  const int64_t parts = std::clamp<int64_t>(entries / std::max<int64_t>(height, 1), 1, threads);
  const auto start_of = [&](int64_t part) {
    return part < parts ? entries / parts * part : entries;
  };
  const auto fill = [&]<class Index, class T>(Index* offsets, Index* columns, T* values) {
    const Buffer<Index> counts(height, parts);
    parallel_for(parts, threads, [&](int64_t part) {
      Index* own = counts.data() + part * height;
      std::fill_n(own, height, 0);
      for (int64_t entry = start_of(part), end = start_of(part + 1); entry < end; ++entry) {
        ++own[rows[entry]];
      }
    });
    for (int64_t row = 0; row < height; ++row) {
      Index next = offsets[row];
      for (int64_t part = 0; part < parts; ++part) {
        next += std::exchange(counts[part * height + row], next);
      }
      offsets[row + 1] = next;
    }
    parallel_for(parts, threads, [&](int64_t part) {
      Index* next = counts.data() + part * height;
      const T* items = reinterpret_cast<const T*>(given.bytes());
      const int64_t step = given.strides()[0];
      auto column_of = columns_from(start_of(part));
      for (int64_t entry = start_of(part), end = start_of(part + 1); entry < end; ++entry) {
        const Index place = next[rows[entry]]++;
        columns[place] = static_cast<Index>(column_of(entry));
        values[place] = items[entry * step];
      }
    });
  };
  return make_csr(shape, entries, index_model, given.dtype(), fill);
}

AnyArray csr_from_csc(const AnyArray& array) {
  const Compressed pattern(array);
  const Indices& offsets = pattern.offsets;
  const auto columns_from = [&](int64_t first) {
    return [offsets, column = offsets.lower_bound(0, pattern.rows + 1, first + 1) -
                              1](int64_t entry) mutable {
      while (offsets[column + 1] <= entry) {
        ++column;
      }
      return column;
    };
  };
  return sort_by_row(pattern.indices, array.values(), array.shape(), index_type(array),
                     columns_from);
}

AnyArray csr_from_row_sparse(const AnyArray& array) {
  const Indices rows(array.indices());
  const int64_t count = array.indices().size();
  const Elements given = as_matrix(array.values());
  const int64_t width = given.shape()[1];
  const auto fill = [&]<class Index, class T>(Index* offsets, Index* columns, T* values) {
    const int64_t height = array.shape()[0];
    std::fill_n(offsets, height + 1, 0);
    for (int64_t place = 0; place < count; ++place) {
      offsets[rows[place] + 1] += static_cast<Index>(width);
      std::iota(columns + place * width, columns + (place + 1) * width, 0);
      convert(matrix_row(given, place), width, given.dtype(), values + place * width);
    }
    std::partial_sum(offsets, offsets + height + 1, offsets);
  };
  return make_csr(array.shape(), array.nnz(), index_type(array), array.dtype(), fill);
}

AnyArray broadcast_csr(const AnyArray& array, const Dims& shape) {
  const Compressed pattern(array);
  const int64_t rows = shape.size() == 1 ? 1 : shape[0];
  const int64_t width = shape[shape.size() - 1];
  const bool one_row = pattern.rows != rows;
  const int64_t copies = pattern.columns != width ? width : 1;
  const int64_t entries =
      pattern.entries == 0 ? 0 : element_count({pattern.entries, copies, one_row ? rows : 1});
  const Strip given(array.values());
  const auto fill = [&]<class Index, class T>(Index* offsets, Index* columns, T* values) {
    offsets[rows] = static_cast<Index>(entries);
    parallel_for(rows, threads_for(static_cast<double>(entries)), [&](int64_t row) {
      const int64_t first = one_row ? 0 : pattern.offsets[row];
      const int64_t count = pattern.length(one_row ? 0 : row) * copies;
      const int64_t start = one_row ? row * count : first * copies;
      offsets[row] = static_cast<Index>(start);
      Strip line = given.from(first);
      if (copies == 1) {
        convert(pattern.indices.strip().from(first), count, dtype_of<Index>(), columns + start);
      } else {
        std::iota(columns + start, columns + start + count, 0);
        line.step = 0;
      }
      convert(line, count, given.dtype, values + start);
    });
  };
  return make_csr(shape, entries, index_type(array), array.dtype(), fill);
}

AnyArray broadcast_row_sparse(const AnyArray& array, const Dims& shape) {
  Elements rows = array.indices();
  if (array.shape()[0] != shape[0] && rows.size() > 0) {
    const Tensor all(index_type(index_type(array), {shape[0]}, 0), {shape[0]});
    const auto count_up = [](auto values) { std::iota(values.begin(), values.end(), 0); };
    all.dtype() == kInt32 ? count_up(all.values<int32_t>()) : count_up(all.values<int64_t>());
    rows = all;
  }
  const Dims stored = with_rows(shape, rows.size());
  return {Storage::kRowSparse, rows, rows, broadcast_to(array.values(), stored), shape};
}

bool same_indices(const Elements& a, const Elements& b) {
  const int64_t count = a.size();
  if (count != b.size()) return false;
  if (a.dtype() == b.dtype() && a.bytes() == b.bytes()) return true;
  return Indices(a).visit([&](const auto* first) {
    return Indices(b).visit(
        [&](const auto* second) { return std::equal(first, first + count, second); });
  });
}

}  // namespace

AnyArray new_csr(const Dims& shape, int64_t entries, DType index_model, DType dtype) {
  const DType index = index_type(index_model, shape, entries);
  const Tensor values(dtype, {entries});
  const Tensor columns(index, {entries});
  const int64_t rows = shape.size() == 1 ? 1 : shape[0];
  const Tensor offsets(index, {std::min(rows, std::numeric_limits<int64_t>::max() - 1) + 1});
  std::fill_n(offsets.bytes(), index.bytes(), std::byte{});
  return {Storage::kCsr, offsets, columns, values, shape};
}

AnyArray transposed(const AnyArray& array) {
  if (array.is_number()) return array;
  const AnyArray matrix = with_rank(array, 2);
  const Dims shape{matrix.shape()[1], matrix.shape()[0]};
  const Elements& values = matrix.values();
  if (!array.is_sparse()) {
    return values.with_layout(shape, {values.strides()[1], values.strides()[0]});
  }
  return {array.storage() == Storage::kCsr ? Storage::kCsc : Storage::kCsr, array.offsets(),
          array.indices(), values, shape};
}

AnyArray vector_as_csr(const AnyArray& array) {
  if (array.storage() != Storage::kRowSparse || array.shape().size() != 1) return array;
  const std::array<int64_t, 2> ends{0, array.nnz()};
  return {Storage::kCsr, converted(ends, index_type(array.indices().dtype(), {}, ends[1])),
          array.indices(), array.values(), array.shape()};
}

AnyArray with_rank(const AnyArray& array, int rank) {
  if (array.shape().size() >= rank) return array;
  const Dims shape = padded(array.shape(), rank);
  if (!array.is_sparse()) return broadcast_to(array.values(), shape);
  return {array.storage(), array.offsets(), array.indices(), array.values(), shape};
}

AnyArray as_csr(const AnyArray& array) {
  if (array.storage() == Storage::kCsc) return csr_from_csc(array);
  if (array.storage() != Storage::kRowSparse) return array;
  return array.shape().size() == 1 ? vector_as_csr(array) : csr_from_row_sparse(array);
}

AnyArray csr_from_coordinates(const Subject& subject, const TensorView& rows,
                              const TensorView& columns, const TensorView& values,
                              const Dims& shape) {
  if (shape.size() != 2 || shape[0] < 0 || shape[1] < 0) {
    fail(subject.who, part_name(subject, "shape"), " is ", shape, ", but must be two sizes");
  }
  checked(subject, values);
  if (rows.shape() != values.shape() || columns.shape() != values.shape()) {
    fail(subject.who, part_name(subject, "rows, columns and values"), " have the shapes ",
         rows.shape(), ", ", columns.shape(), " and ", values.shape(), ", but must have one");
  }
  const Elements plain_rows = checked_coordinates(subject, "rows", rows, shape[0], "rows");
  const Elements plain_columns =
      checked_coordinates(subject, "columns", columns, shape[1], "columns");
  const auto columns_from = [indices = Indices(plain_columns)](int64_t) {
    return [indices](int64_t entry) { return indices[entry]; };
  };
  return sort_by_row(Indices(plain_rows), values, shape, plain_columns.dtype(), columns_from);
}

AnyArray broadcast(const AnyArray& array, const Dims& shape) {
  if (array.shape() == shape) return array;
  if (array.storage() == Storage::kCsr) return broadcast_csr(array, shape);
  return broadcast_row_sparse(array, shape);
}

bool same_pattern(const AnyArray& a, const AnyArray& b) {
  return (a.storage() == Storage::kRowSparse || same_indices(a.offsets(), b.offsets())) &&
         same_indices(a.indices(), b.indices());
}

}  // namespace oarlock::sparse
