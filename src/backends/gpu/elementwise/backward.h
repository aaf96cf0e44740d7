// Gradients: a term for each cell that the result stores, and then their sums.
#pragma once

#include <array>
#include <vector>

#include "backends/gpu/elementwise/forward.h"

namespace oarlock::gpu::elementwise {

/// An array that stores the cells that a product or a quotient does.
inline Array frame_of_result(const Call& call, Operation operation, const Array& a, const Array& b,
                             const Shape& shape) {
  const bool is_sparse = operation == Operation::kDivide ? a.is_sparse() && !b.is_sparse()
                                                         : a.is_sparse() || b.is_sparse();
  if (!is_sparse) return {Storage::kDense, shape, {}, {}};
  const Array& kept = a.is_sparse() ? a : b;
  const bool is_alone = a.is_sparse() != b.is_sparse();
  const bool are_twins = a.storage == b.storage && is_same_memory(a.lines, b.lines);
  if ((is_alone || are_twins) && kept.shape == shape) return kept;
  return sparse_result(call, operation, a, b, target_for(a, b, shape));
}

/// What each cell of the result adds to the gradient of a, and of b but for its sign.
inline std::array<Array, 2> gradient_terms(const Call& call, Operation operation, const Array& a,
                                           const Array& b, const Array& grad) {
  // Whatever cell such an operand stores, the result stores too.
  if (operation == Operation::kAdd || operation == Operation::kSubtract) return {grad, grad};
  const Array frame = frame_of_result(call, operation, a, b, grad.shape);
  const Values g = values_at(call, grad, frame);
  const Values x = values_at(call, a, frame);
  const Values y = values_at(call, b, frame);
  constexpr Operation kTimes = Operation::kMultiplyByConjugate;
  constexpr Operation kOver = Operation::kDivideByConjugate;
  const bool divides = operation == Operation::kDivide;
  std::array terms{frame, frame};
  terms[0].values = combined(call, divides ? kOver : kTimes, g, y);
  terms[1].values = combined(call, kTimes, divides ? terms[0].values : g, x);
  if (divides) combine_into(call, kOver, terms[1].values, y, terms[1].data());
  return terms;
}

/// Sums all the lines, at as many `wanted` indices as `shape` has cells.
inline Values sum_across_lines(const Call& call, const Array& terms, Indices wanted,
                               const Shape& shape) {
  const Lines& lines = terms.lines;
  Values sums = new_sums(call, shape);
  const int64_t count = element_count(shape);
  const Keyed by_index = sorted_by_key(call, {lines.indices}, lines.entries, lines.length);
  const Indices bounds = new_indices(call, 2 * count, lines.is_wide());
  // Where each wanted index starts and ends among the sorted ones.
  call.for_each(2 * count, [=] __device__(int64_t item) {
    bounds.set(item, by_index.keys.lower_bound(0, lines.entries, wanted[item / 2] + item % 2));
  });
  sum_segments(call, terms.values.source, lines.entries, 1, by_index.entries,
               {count, std::min(lines.count, lines.entries), bounds, 2}, sums.source);
  return sums;
}

inline Values gather_compressed(const Call& call, const Array& terms, const Array& operand) {
  const Lines& lines = terms.lines;
  const Lines own = lines_for(terms.storage, padded(operand.shape, 2), 0);
  const bool keeps_lines = own.count == lines.count;
  const bool keeps_indices = own.length == lines.length;
  if (keeps_lines && keeps_indices) return values_at(call, terms, operand);
  if (keeps_indices) {
    // A sparse line may be far too long for a sum at every index.
    if (operand.is_sparse() && operand.lines.count == 1 && operand.lines.length == lines.length) {
      return sum_across_lines(call, terms, operand.lines.indices, operand.values.shape);
    }
    return values_at(call, dense_array(sum_across_lines(call, terms, {}, operand.shape)), operand);
  }
  const Values sums = new_sums(call, operand.shape);
  const Segments each_line{lines.count, std::min(lines.length, lines.entries), lines.offsets};
  sum_segments(call, terms.values.source, lines.entries, 1, {},
               keeps_lines ? each_line : equal_segments(1, lines.entries), sums.source);
  return values_at(call, dense_array(sums), operand);
}

/// Sums terms of the result's shape to an operand's shape, and takes those that it stores.
inline Values gather(const Call& call, const Array& terms, const Array& operand) {
  if (terms.shape == operand.shape) return values_at(call, terms, operand);
  if (terms.storage == Storage::kCsr || terms.storage == Storage::kCsc) {
    return gather_compressed(call, terms, operand);
  }
  const Shape shape = padded(operand.shape, terms.shape.size());
  if (!terms.is_sparse() || shape[0] == 1) {
    const Values sums = broadcast(sum_dense(call, terms.values, shape), operand.shape);
    return values_at(call, dense_array(sums), operand);
  }
  const Values sums = sum_dense(call, terms.values, with_first_size(shape, terms.lines.entries));
  return values_at(call, {Storage::kRowSparse, shape, terms.lines, sums}, operand);
}

inline void write_gradient(const Call& call, const char* name, const Array& terms,
                           const Array& operand, bool negates) {
  if (!call.has(name)) return;
  const Target target{operand.storage, operand.shape, operand.lines.is_wide(), name};
  const Values out = operand.is_sparse() ? target.with_lines_of(call, operand.lines).values
                                         : values_of(call.raw_output(name).parts[0]);
  if (element_count(out.shape) == 0) return;
  convert_into(call, gather(call, terms, operand), out.source, negates);
}

inline void run_backward(const Call& call, Operation operation) {
  const std::vector<Array> operands = read_operands(call, {"a", "b", "grad"});
  const Array& a = operands[0];
  const Array& b = operands[1];
  const std::array terms = gradient_terms(call, operation, a, b, operands[2]);
  write_gradient(call, "da", terms[0], a, /*negates=*/false);
  write_gradient(call, "db", terms[1], b,
                 operation == Operation::kSubtract || operation == Operation::kDivide);
}

}  // namespace oarlock::gpu::elementwise
