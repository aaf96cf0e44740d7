#include "ops/elementwise/definition.h"

#include "base/message.h"
#include "core/contract.h"
#include "core/layout.h"
#include "core/sparse/checks.h"
#include "ops/elementwise/promotion.h"

namespace oarlock::elementwise {
namespace {

TensorType result_type(Operation operation, const Operator& op, const Arguments& arguments) {
  const AnyArray& a = array_of(arguments.inputs[kA]);
  const AnyArray& b = array_of(arguments.inputs[kB]);
  const std::optional<Dims> shape = broadcast_shapes(a.shape(), b.shape());
  if (!shape) {
    fail(op.name, "a is ", a.shape(), " and b is ", b.shape(),
         ", which do not broadcast: from the last, each two sizes must be equal, or one be 1");
  }
  const DType dtype = result_dtype(op.name, operation, a, b);
  if (traversal_of(operation, a, b) == Traversal::kIntoDense) return {dtype, *shape};
  const Storage storage = sparse_storage(a, b, shape->size());
  if (storage != Storage::kRowSparse && shape->size() > 2) {
    fail(op.name, "a is ", a.shape(), " and b is ", b.shape(), ", so the result would be a ",
         sparse::storage_name(storage), " array of ", shape->size(),
         " dimensions, but that has at most 2");
  }
  return {dtype, *shape, storage};
}

template <Operation kOperation>
CallTypes forward_rule(const Operator& op, const Arguments& arguments) {
  const TensorType out = result_type(kOperation, op, arguments);
  // Wrapping arithmetic gives the same bits with or without a sign.
  return {out.dtype.kind == DType::Kind::kUInt ? kInt64 : out.dtype, {out}};
}

template <Operation kOperation>
CallTypes backward_rule(const Operator& op, const Arguments& arguments) {
  const TensorType out = result_type(kOperation, op, arguments);
  const AnyArray& grad = array_of(arguments.inputs[kGrad]);
  if (grad.shape() != out.shape) {
    fail(op.name, "grad is ", grad.shape(), ", but must be ", out.shape, ", as the result is");
  }
  CallTypes types{backward_dtype(out.dtype, grad), {}};
  for (const InputPlace place : {kA, kB}) {
    const AnyArray& operand = array_of(arguments.inputs[place]);
    types.outputs.push_back(
        {gradient_dtype(types.dtype, operand), operand.shape(), operand.storage()});
  }
  return types;
}

Operand any_array(const char* name) {
  return {.name = name, .dims = {}, .kind = Operand::Kind::kAny};
}

template <Operation kOperation>
void define(std::vector<Operator>& all) {
  const auto place = static_cast<size_t>(kOperation);
  Operator backward{.name = kBackward[place],
                    .dtypes = {kFloat32, kFloat64, kComplex64, kComplex128},
                    .dimensions = {},
                    .inputs = {any_array("a"), any_array("b"), any_array("grad")},
                    .attributes = {},
                    .outputs = {any_array("da"), any_array("db")},
                    .rule = backward_rule<kOperation>};
  Operator forward = backward;
  forward.name = kForward[place];
  if (kOperation != Operation::kDivide)
    forward.dtypes.insert(forward.dtypes.end(), {kInt32, kInt64});
  forward.inputs.pop_back();
  forward.outputs = {any_array("out")};
  forward.backward = backward.name;
  forward.rule = forward_rule<kOperation>;
  all.insert(all.end(), {forward, backward});
}

}  // namespace

Traversal traversal_of(Operation operation, const AnyArray& a, const AnyArray& b) {
  using enum Traversal;
  const bool both = a.is_sparse() && b.is_sparse();
  if (operation == Operation::kDivide) {
    return a.is_sparse() && !b.is_sparse() ? kKeepPattern : kIntoDense;
  }
  if (operation != Operation::kMultiply) return both ? kUnion : kIntoDense;
  if (both) return kIntersection;
  return a.is_sparse() || b.is_sparse() ? kKeepPattern : kIntoDense;
}

Storage sparse_storage(const AnyArray& a, const AnyArray& b, int rank) {
  // Under more dimensions, a row-sparse array's rows are no longer the result's.
  const auto own = [rank](const AnyArray& array) {
    const bool is_turned = array.storage() == Storage::kRowSparse && array.shape().size() < rank;
    return is_turned ? Storage::kCsr : array.storage();
  };
  if (!a.is_sparse()) return own(b);
  return !b.is_sparse() || own(a) == own(b) ? own(a) : Storage::kCsr;
}

std::vector<Operator> definitions() {
  std::vector<Operator> all;
  define<Operation::kAdd>(all);
  define<Operation::kSubtract>(all);
  define<Operation::kMultiply>(all);
  define<Operation::kDivide>(all);
  return all;
}

AnyArray checked_out(std::string_view who, const AnyArray& out) {
  bool is_in_order = false;
  AnyArray plain = sparse::checked({who, "out"}, out, &is_in_order);
  if (!is_in_order) {
    fail(who, "out has indices that are unsorted or repeated, but must have them in order");
  }
  return plain;
}

void refuse_pattern_of_out(std::string_view who) {
  fail(who, "out stores other entries than the result has, but must have the result's pattern");
}

}  // namespace oarlock::elementwise
