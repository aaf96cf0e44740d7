// The steps that gradients are made of.
#pragma once

#include "backends/cpu/elementwise/traversals.h"
#include "core/layout.h"
#include "core/sparse/formats.h"

namespace oarlock::cpu::elementwise {

/// Arithmetic in one type, on arrays that are in order.
struct Steps {
  [[nodiscard]] AnyArray run(Operation operation, Traversal traversal, const AnyArray& a,
                             const AnyArray& b) const {
    const Dims shape = broadcast_shapes(a.shape(), b.shape()).value_or(Dims{});
    return compute({kernels, who, operation, traversal, dtype, shape, {}, true, true}, a, b);
  }

  [[nodiscard]] AnyArray prepared(const char* name, const AnyArray& array) const {
    return sparse::in_order({who, name}, sparse::with_checked_offsets({who, name}, array), dtype);
  }

  [[nodiscard]] AnyArray conjugate(const AnyArray& array) const {
    if (!is_complex(array.dtype())) return array;
    const Tensor values = converted(array.values(), dtype);
    static constexpr std::array kSigns{1, -1};
    const Tensor signs = converted(kSigns, real_type(dtype));
    // A pair of parts at a time, each by itself.
    const MutableTensorView parts(values.bytes(), 0, Device{}, signs.dtype(), {values.size(), 2},
                                  {2, 1});
    const Job job{kernels, who, Operation::kMultiply, Traversal::kIntoDense, signs.dtype(), {}};
    combine_lines(job, parts.shape(), {parts}, {parts}, {signs});
    return sparse::with_values(array, values);
  }

  /// The values of `array` at the entries of `pattern`, which has its shape.
  [[nodiscard]] Elements values_at(const AnyArray& array, const AnyArray& pattern) const {
    using enum Traversal;
    if (!array.is_sparse()) return run(Operation::kFirst, kKeepPattern, array, pattern).values();
    if (array.storage() == pattern.storage() && sparse::same_pattern(array, pattern)) {
      return array.values();
    }
    if (pattern.storage() == Storage::kCsc) {
      const bool turns = array.storage() != Storage::kRowSparse;
      return values_at(sparse::transposed(turns ? array : sparse::as_csr(array)),
                       sparse::transposed(pattern));
    }
    const Dims& stored = pattern.values().shape();
    const AnyArray blank = sparse::with_values(pattern, broadcast_to(AnyArray(0).values(), stored));
    const AnyArray shared = run(Operation::kFirst, kIntersection, array, blank);
    return run(Operation::kFirst, kUnion, shared, blank)
        .values()
        .with_layout(stored, row_major_strides(stored));
  }

  [[nodiscard]] AnyArray at_entries(const AnyArray& array, const AnyArray& pattern) const {
    return sparse::with_values(pattern, values_at(array, pattern));
  }

  /// Sums terms of the result's shape to an operand's shape, and takes those that it stores.
  [[nodiscard]] Elements gather(const AnyArray& terms, const AnyArray& operand) const {
    const AnyArray sums = sum_to(*kernels, sparse::vector_as_csr(terms), operand.shape());
    if (operand.is_sparse()) return values_at(sums, operand);
    return sums.is_sparse() ? Elements(sparse::dense_from(sums)) : sums.values();
  }

  const ElementwiseKernels* kernels;
  std::string_view who;
  DType dtype;
};

/// With indices of its own.
inline AnyArray with_pattern_of(const AnyArray& operand, const Elements& values) {
  if (!operand.is_sparse()) return values;
  const bool is_compressed = operand.storage() != Storage::kRowSparse;
  const DType index =
      sparse::index_type(sparse::index_type(operand), is_compressed ? operand.shape() : Dims{},
                         operand.indices().size());
  const auto copy = [index](const Elements& part) { return converted(part, index); };
  return sparse::with_parts(operand, copy, values);
}

}  // namespace oarlock::cpu::elementwise
