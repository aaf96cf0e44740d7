// The ways through operands. Each takes offsets that are checked, and indices that are plain.
#pragma once

#include "backends/cpu/elementwise/job.h"

namespace oarlock::cpu::elementwise {

/// Brings operands of any storage and shape to the traversal that the job names.
AnyArray compute(const Job& job, const AnyArray& a, const AnyArray& b);

/// An array along a walk over dense lines.
struct Walked {
  AnyArray array;
  /// If not null, place i on the walk's first axis stands for this array's row picks[i].
  const Elements* picks = nullptr;
};

/// Writes every element of `shape` in a dense `out`. The operands may also be CSR, or row-sparse
/// with two or more dimensions, and broadcast to that shape.
void combine_lines(const Job& job, const Dims& shape, const Walked& out, const Walked& a,
                   const Walked& b);

/// A row-sparse result, of operands that are row-sparse, of its rank, or dense.
AnyArray combine_rows(const Job& job, const AnyArray& a, const AnyArray& b);

/// One operand is a CSR matrix of the job's shape. The other is dense, or has the same pattern.
AnyArray keep_pattern(const Job& job, const AnyArray& a, const AnyArray& b);

/// As that, but writes each result over the element of the dense operand that it came from.
void update_at_entries(const Job& job, const AnyArray& a, const AnyArray& b);

/// The union or the intersection of two CSR matrices of the job's shape.
AnyArray merge_patterns(const Job& job, const AnyArray& a, const AnyArray& b);

/// The intersection of two CSR matrices, of which at least one is repeated to fill the shape.
AnyArray intersect_repeated(const Job& job, const AnyArray& a, const AnyArray& b);

/// Sums terms over the axes along which `shape` broadcasts to theirs. If nothing is summed, or if
/// they are row-sparse, they must be in order. A vector must not be row-sparse. The result has that
/// shape, and any storage and precision. It is sparse wherever dense would cost much more than the
/// terms do.
AnyArray sum_to(const ElementwiseKernels& kernels, const AnyArray& terms, const Dims& shape);

}  // namespace oarlock::cpu::elementwise
