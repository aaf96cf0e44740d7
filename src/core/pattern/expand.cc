// A pattern in other forms.
#include <algorithm>
#include <vector>

#include "base/message.h"
#include "base/parallel.h"
#include "core/layout.h"
#include "core/numbers.h"
#include "core/pattern/row_reader.h"

namespace oarlock {
namespace {

Tensor zeros_per_head(std::string_view who, const Pattern& pattern, DType dtype, const Dims& each) {
  return allocating_for(who, [&] { return zeros(dtype, leading_dims(pattern.shape(), 2) + each); });
}

/// Where cell number `cell` starts, when `length` is cut into `cells` nearly equal ones.
int64_t cell_start(int64_t cell, int64_t cells, int64_t length) {
  return ceil_div(cell * length, cells);
}

}  // namespace

PatternCsr Pattern::to_csr() const {
  constexpr std::string_view kWho = "Pattern.to_csr";
  const Tensor columns = zeros_per_head(kWho, *this, kInt32, {nnz()});
  const Tensor offsets = zeros_per_head(kWho, *this, kInt64, {num_queries() + 1});
  RowReader reader(*storage_);
  for (int64_t head = 0; head < num_heads(); ++head) {
    int64_t* ends = offsets.data<int64_t>() + head * (num_queries() + 1) + 1;
    int32_t* keys = columns.data<int32_t>() + head * nnz();
    int64_t count = 0;
    for (int64_t query = 0; query < num_queries(); ++query) {
      for (const KeyRun run : reader.row(head, query)) {
        for (int32_t i = 0; i < run.count; ++i) {
          keys[count++] = run.start + i * run.step;
        }
      }
      ends[query] = count;
    }
  }
  return {offsets, columns};
}

Tensor Pattern::to_mask() const {
  Tensor mask = zeros_per_head("Pattern.to_mask", *this, kBool, {num_queries(), num_keys()});
  bool* flags = mask.data<bool>();
  RowReader reader(*storage_);
  for (int64_t index = 0; index < num_heads() * num_queries(); ++index, flags += num_keys()) {
    for (const KeyRun run : reader.row(index / num_queries(), index % num_queries())) {
      for (int32_t i = 0; i < run.count; ++i) {
        flags[run.start + i * run.step] = true;
      }
    }
  }
  return mask;
}

Tensor Pattern::density(Extent cells) const {
  constexpr std::string_view kWho = "Pattern.density";
  if (cells.queries < 1 || cells.keys < 1) {
    fail(kWho, "cells is ", Dims{cells.queries, cells.keys}, ", but each must be at least 1");
  }
  const int64_t rows = std::min(cells.queries, num_queries());
  const int64_t columns = std::min(cells.keys, num_keys());
  Tensor picture = zeros_per_head(kWho, *this, kFloat32, {rows, columns});
  if (picture.size() == 0) return picture;
  std::vector<int64_t> edges(columns + 1);
  for (int64_t column = 0; column <= columns; ++column) {
    edges[column] = cell_start(column, columns, num_keys());
  }

  const double cycles = static_cast<double>(num_heads()) * static_cast<double>(nnz());
  parallel_for(num_heads() * rows, threads_for(cycles), [&](int64_t line) {
    const int64_t first = cell_start(line % rows, rows, num_queries());
    const int64_t end = cell_start(line % rows + 1, rows, num_queries());
    std::vector<int64_t> counts(columns);
    RowReader reader(*storage_);
    for (int64_t query = first; query < end; ++query) {
      for (KeyRun run : reader.row(line / rows, query)) {
        for (int64_t column = run.start * columns / num_keys(); run.count > 0; ++column) {
          counts[column] += take_front(run, count_below(run, edges[column + 1])).count;
        }
      }
    }
    float* shares = picture.data<float>() + line * columns;
    for (int64_t column = 0; column < columns; ++column) {
      const int64_t area = (end - first) * (edges[column + 1] - edges[column]);
      shares[column] = static_cast<float>(counts[column]) / static_cast<float>(area);
    }
  });
  return picture;
}

}  // namespace oarlock
