// Bringing any mix of storages and shapes to one of the traversals.
#include <cstdlib>

#include "backends/cpu/elementwise/traversals.h"
#include "core/layout.h"
#include "core/sparse/formats.h"

namespace oarlock::cpu::elementwise {
namespace {

/// The same job, with its result seen another way.
template <class View>
Job viewed(Job job, const Dims& shape, View view) {
  job.shape = shape;
  if (job.out) job.out = view(*job.out);
  return job;
}

AnyArray compute_transposed(const Job& job, const AnyArray& a, const AnyArray& b) {
  using sparse::transposed;
  return transposed(
      compute(viewed(job, {job.shape[1], job.shape[0]}, transposed), transposed(a), transposed(b)));
}

/// Whether it is cheapest to go down columns, which then makes a dense result column-major.
bool lies_by_columns(const Job& job, const AnyArray& a, const AnyArray& b) {
  if (job.shape.size() != 2) return false;
  if (a.is_sparse() || b.is_sparse()) return sparse_storage(a, b, 2) == Storage::kCsc;
  const auto leaning = [](const Elements& dense) {
    const Dims strides = broadcast_strides(dense.shape(), dense.strides(), 2);
    if (strides[0] == 0 || strides[1] == 0) return 0;
    return std::abs(strides[0]) < std::abs(strides[1]) ? 1 : -1;
  };
  return !job.out && leaning(a.values()) + leaning(b.values()) > 0;
}

/// Adds to or takes from a dense operand that is `out`, at the other's entries alone, if it can.
bool update_in_place(const Job& job, const AnyArray& a, const AnyArray& b) {
  const AnyArray& dense = a.is_sparse() ? b : a;
  const AnyArray& change = a.is_sparse() ? a : b;
  const bool zero_does_nothing =
      job.operation == Operation::kAdd || (job.operation == Operation::kSubtract && b.is_sparse());
  if (!job.out || !zero_does_nothing || a.is_sparse() == b.is_sparse() ||
      !same_elements(dense.values(), job.out->values())) {
    return false;
  }
  const int rank = job.shape.size();
  if (change.storage() == Storage::kCsr && change.shape() == job.shape) {
    update_at_entries(job, a, b);
    return true;
  }
  if (change.storage() != Storage::kRowSparse || change.shape().size() != rank ||
      change.shape()[0] != job.shape[0]) {
    return false;
  }
  const Walked rows{dense, &change.indices()};
  const Walked stored{change.values()};
  combine_lines(job, with_rows(job.shape, change.indices().size()), rows,
                a.is_sparse() ? stored : rows, a.is_sparse() ? rows : stored);
  return true;
}

AnyArray into_dense(const Job& job, const AnyArray& a, const AnyArray& b) {
  AnyArray out = job.out ? *job.out : AnyArray(Tensor(job.dtype, job.shape));
  if (update_in_place(job, a, b)) return out;
  const auto by_rows = [](const AnyArray& array) {
    return Walked{array.storage() == Storage::kCsc ? sparse::as_csr(array) : array};
  };
  combine_lines(job, job.shape, {out}, by_rows(a), by_rows(b));
  return out;
}

AnyArray intersect_into(Job job, const AnyArray& a, const AnyArray& b) {
  const std::optional<AnyArray> out = std::exchange(job.out, std::nullopt);
  AnyArray result = intersect_repeated(job, a, b);
  if (!out) return result;
  job.out = out;
  job.operation = Operation::kFirst;
  return keep_pattern(job, result, result);
}

AnyArray into_csr(const Job& job, const AnyArray& a, const AnyArray& b) {
  if (job.traversal == Traversal::kIntersection && a.shape() != b.shape()) {
    return intersect_into(job, a, b);
  }
  const auto whole = [&](const AnyArray& array) {
    return array.is_sparse() ? sparse::broadcast(array, job.shape) : array;
  };
  const AnyArray x = whole(a);
  const AnyArray y = whole(b);
  if (job.traversal == Traversal::kKeepPattern || sparse::same_pattern(x, y)) {
    return keep_pattern(job, x, y);
  }
  return merge_patterns(job, x, y);
}

}  // namespace

AnyArray compute(const Job& job, const AnyArray& a, const AnyArray& b) {
  if (lies_by_columns(job, a, b)) return compute_transposed(job, a, b);
  const int rank = job.shape.size();
  if (job.traversal == Traversal::kIntoDense) {
    return into_dense(job, sparse::vector_as_csr(a), sparse::vector_as_csr(b));
  }

  const Storage storage = sparse_storage(a, b, rank);
  if (storage == Storage::kRowSparse && rank > 1) return combine_rows(job, a, b);
  const auto as_matrix = [](const AnyArray& array) {
    return sparse::with_rank(sparse::as_csr(array), 2);
  };
  const Dims matrix = rank == 2 ? job.shape : Dims{1, job.shape[0]};
  const AnyArray result = into_csr(viewed(job, matrix, as_matrix), as_matrix(a), as_matrix(b));
  return {storage, result.offsets(), result.indices(), result.values(), job.shape};
}

}  // namespace oarlock::cpu::elementwise
