// matmul, sampled_matmul and sum, and their gradients.
#include "oarlock/products.h"

#include "base/message.h"
#include "core/numbers.h"
#include "core/sparse/checks.h"
#include "ops/elementwise/promotion.h"
#include "ops/kit/builtins.h"
#include "ops/products/reference.h"
#include "ops/products/shapes.h"

namespace oarlock {
namespace products {
namespace {

std::string_view kind_of(const AnyArray& array) {
  return array.is_number() ? "a number" : sparse::storage_name(array.storage());
}

void require_storage(const Call& call, const char* name, bool is_sparse) {
  const AnyArray& array = call.array(name);
  if (array.is_sparse() == is_sparse) return;
  fail<TypeError>(call.op.name, name, " is ", kind_of(array), ", but must be a ",
                  is_sparse ? "sparse" : "dense", " array");
}

DType product_dtype(const Call& call) {
  return elementwise::result_dtype(call.op.name, elementwise::Operation::kMultiply, call.array("a"),
                                   call.array("b"));
}

TensorType matmul_type(const Call& call) {
  const AnyArray& a = call.array("a");
  const AnyArray& b = call.array("b");
  if (a.is_sparse() == b.is_sparse()) {
    fail<TypeError>(call.op.name, "a is ", kind_of(a), " and b is ", kind_of(b),
                    ", but one must be sparse and the other dense");
  }
  for (const char* name : {"a", "b"}) {
    const Dims& shape = call.array(name).shape();
    if (shape.size() == 1 || shape.size() == 2) continue;
    fail(call.op.name, name, " is ", shape, ", but must be a matrix or a vector");
  }
  if (const int64_t inner = a.shape()[a.shape().size() - 1]; inner != b.shape()[0]) {
    fail(call.op.name, "b's first size is ", b.shape()[0], ", but must be a's last, which is ",
         inner, " (a is ", a.shape(), ", b is ", b.shape(), ")");
  }
  return {product_dtype(call), product_shape(a.shape(), b.shape())};
}

TensorType sampled_type(const Call& call) {
  require_storage(call, "s", true);
  require_storage(call, "a", false);
  require_storage(call, "b", false);
  return {product_dtype(call), call.array("s").shape(), call.array("s").storage()};
}

/// It also makes the axis count from the start.
TensorType sum_type_of(Call& call) {
  require_storage(call, "a", true);
  const AnyArray& a = call.array("a");
  const bool is_own = is_inexact(a.dtype()) || a.dtype() == dtype_of<uint64_t>();
  const DType dtype = is_own ? a.dtype() : kInt64;
  const std::optional<int64_t> given = call.attribute<int64_t>("axis");
  if (!given) return {dtype, {}};
  const int rank = a.shape().size();
  if (*given < -rank || *given >= rank) {
    fail(call.op.name, "axis is ", *given, ", but must be from ", -rank, " to ", rank - 1,
         ", as a is ", a.shape());
  }
  const auto axis = static_cast<int>(*given < 0 ? *given + rank : *given);
  call.set_attribute("axis", int64_t{axis});
  return {dtype, a.shape().slice(0, axis) + a.shape().slice(axis + 1, rank)};
}

template <auto kResultType>
void forward_rule(Call& call) {
  const DType dtype = (call.result("out").type = kResultType(call)).dtype;
  // Wrapping arithmetic gives the same bits with or without a sign.
  call.dtype = dtype.kind == DType::Kind::kUInt ? kInt64 : dtype;
}

template <auto kResultType>
void backward_rule(Call& call) {
  const TensorType out = kResultType(call);
  const AnyArray& grad = call.array("grad");
  if (grad.shape() != out.shape) {
    fail(call.op.name, "grad is ", grad.shape(), ", but must be ", out.shape, ", as the result is");
  }
  call.dtype = elementwise::backward_dtype(out.dtype, grad);
  for (Result& result : call.results) {
    const auto& operand = std::get<AnyArray>(call.arguments.inputs[result.model.place]);
    result.type.dtype = elementwise::gradient_dtype(call.dtype, operand);
  }
}

ProductGradients gradients(Request request, const AnyArray& grad, const AnyArray& a,
                           const AnyArray& b) {
  const std::vector<AnyArray> both =
      request.input("grad", grad).input("a", a).input("b", b).evaluate();
  return {both[0], both[1]};
}

}  // namespace
}  // namespace products

void define_products(Builtins& ops) {
  using namespace products;
  constexpr auto kAny = trait::kAnyStorage | trait::kAnyType;
  const auto product = [&](const char* name) {
    return ops.define(name).input("a", "*", kAny).input("b", "*", kAny);
  };
  const auto sampled = [&](const char* name) {
    return ops.define(name)
        .input("s", "M, N", kAny)
        .input("a", "M, K", kAny)
        .input("b", "K, N", kAny)
        .size("M", "number of rows")
        .size("N", "number of columns")
        .size("K", "inner size");
  };
  const auto total = [&](const char* name) {
    return ops.define(name).input("a", "*", kAny).option<int64_t>("axis");
  };
  const auto with_gradient = [&](extension::Definition op) {
    return op.input("grad", "*", kAny).output_like("da", "a");
  };
  product("matmul").output("out", "*").backward("matmul_backward");
  with_gradient(product("matmul_backward")).output_like("db", "b");
  sampled("sampled_matmul").output("out", "M, N").backward("sampled_matmul_backward");
  with_gradient(sampled("sampled_matmul_backward")).output_like("db", "b");
  total("sum").output("out", "*").backward("sum_backward");
  with_gradient(total("sum_backward"));

  const std::vector inexact{kFloat32, kFloat64, kComplex64, kComplex128};
  const std::vector all{kFloat32, kFloat64, kComplex64, kComplex128, kInt32, kInt64};
  const std::vector summed{kFloat32, kFloat64, kComplex64, kComplex128, kInt64};
  ops.implement("matmul",
                {all, products::forward_rule<matmul_type>, reference_product, matmul_cases});
  ops.implement("matmul_backward", {inexact, products::backward_rule<matmul_type>,
                                    reference_product_backward, matmul_cases});
  ops.implement("sampled_matmul",
                {all, products::forward_rule<sampled_type>, reference_product, sampled_cases});
  ops.implement("sampled_matmul_backward", {inexact, products::backward_rule<sampled_type>,
                                            reference_product_backward, sampled_cases});
  ops.implement("sum", {summed, products::forward_rule<sum_type_of>, reference_sum, sum_cases});
  ops.implement("sum_backward",
                {inexact, products::backward_rule<sum_type_of>, reference_sum_backward, sum_cases});
}

Tensor matmul(const AnyArray& a, const AnyArray& b) {
  return Request("matmul").input("a", a).input("b", b).evaluate()[0].to_dense();
}

AnyArray sampled_matmul(const AnyArray& s, const TensorView& a, const TensorView& b) {
  return Request("sampled_matmul").input("s", s).input("a", a).input("b", b).evaluate()[0];
}

Tensor sum(const AnyArray& a, std::optional<int64_t> axis) {
  return Request("sum").input("a", a).attribute("axis", axis).evaluate()[0].to_dense();
}

ProductGradients matmul_backward(const AnyArray& grad, const AnyArray& a, const AnyArray& b) {
  return products::gradients(Request("matmul_backward"), grad, a, b);
}

ProductGradients sampled_matmul_backward(const AnyArray& grad, const AnyArray& s,
                                         const TensorView& a, const TensorView& b) {
  return products::gradients(Request("sampled_matmul_backward").input("s", s), grad, a, b);
}

AnyArray sum_backward(const AnyArray& grad, const AnyArray& a, std::optional<int64_t> axis) {
  Request request("sum_backward");
  return request.input("grad", grad).input("a", a).attribute("axis", axis).evaluate()[0];
}

}  // namespace oarlock
