// Gradients, as a few forward steps and sums.
#include "backends/cpu/elementwise/steps.h"

namespace oarlock::cpu::elementwise {
namespace {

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
