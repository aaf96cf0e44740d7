// Gradients, as a few forward steps and sums.
#include "backends/cpu/elementwise/traversals.h"
#include "core/layout.h"
#include "core/sparse/formats.h"

namespace oarlock::cpu::elementwise {
namespace {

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

/// What each cell of the result adds to the gradient of a, and of b but for its sign.
std::array<AnyArray, 2> gradient_terms(const Steps& steps, Operation operation, AnyArray grad,
                                       const AnyArray& a, const AnyArray& b, const Call& call) {
  using enum Operation;
  // Whatever cell such an operand stores, the result stores too.
  if (operation == kAdd || operation == kSubtract) return {grad, grad};
  const Traversal traversal = traversal_of(operation, a, b);
  if (traversal != Traversal::kIntoDense) {
    const AnyArray& kept = a.is_sparse() ? a : b;
    const bool is_known = traversal == Traversal::kKeepPattern && kept.shape() == grad.shape();
    grad = steps.at_entries(grad, is_known ? kept : steps.run(kFirst, traversal, a, b));
  }
  const auto apply = [&](Operation step, const AnyArray& terms, const AnyArray& factor) {
    const bool is_dense = traversal == Traversal::kIntoDense;
    return steps.run(step, is_dense ? traversal : traversal_of(step, terms, factor), terms, factor);
  };
  const AnyArray y = steps.conjugate(b);
  const bool needs_first = call.has("da") || operation == kDivide;
  const AnyArray for_a = needs_first ? apply(operation, grad, y) : grad;
  if (!call.has("db")) return {for_a, grad};
  const AnyArray x = steps.conjugate(a);
  if (operation == kMultiply) return {for_a, apply(kMultiply, grad, x)};
  return {for_a, apply(kDivide, apply(kMultiply, for_a, x), y)};
}

/// A copy in `dtype` that repeats its elements wherever the original does.
Elements converted_once(const Elements& values, DType dtype) {
  Dims distinct = values.shape();
  for (int axis = 0; axis < distinct.size(); ++axis) {
    if (values.strides()[axis] == 0) distinct[axis] = std::min<int64_t>(distinct[axis], 1);
  }
  return broadcast_to(Elements(converted(values.with_layout(distinct, values.strides()), dtype)),
                      values.shape());
}

/// With indices of its own.
AnyArray with_pattern_of(const AnyArray& operand, const Elements& values) {
  if (!operand.is_sparse()) return values;
  const bool is_compressed = operand.storage() != Storage::kRowSparse;
  const DType index =
      sparse::index_type(sparse::index_type(operand), is_compressed ? operand.shape() : Dims{},
                         operand.indices().size());
  const auto copy = [index](const Elements& part) { return converted(part, index); };
  return sparse::with_parts(operand, copy, values);
}

}  // namespace

void run_backward(Call& call, const ElementwiseKernels& kernels) {
  const Operation operation = operation_of(call);
  const Steps steps{&kernels, call.op.name, call.dtype};
  const std::array operands{steps.prepared("a", call.array("a")),
                            steps.prepared("b", call.array("b"))};
  AnyArray grad = steps.prepared("grad", call.array("grad"));
  if (!is_inexact(grad.dtype())) {
    grad = sparse::with_values(grad, converted_once(grad.values(), steps.dtype));
  }
  const std::array terms = gradient_terms(steps, operation, grad, operands[kA], operands[kB], call);
  for (const Side side : {kA, kB}) {
    Result& gradient = call.result(side == kA ? "da" : "db");
    if (gradient.is_skipped) continue;
    Elements values = steps.gather(terms[side], operands[side]);
    if (side == kB && (operation == Operation::kSubtract || operation == Operation::kDivide)) {
      values = steps.run(Operation::kSubtract, Traversal::kIntoDense, 0, values).values();
    }
    if (values.dtype() != gradient.type.dtype || values.handle() == grad.values().handle()) {
      values = converted(values, gradient.type.dtype);
    }
    gradient.array = with_pattern_of(operands[side], values);
  }
}

}  // namespace oarlock::cpu::elementwise
