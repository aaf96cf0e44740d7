// Determinants, their logarithms, and their gradients.
#include "oarlock/determinant.h"

#include "ops/factors/systems.h"
#include "ops/inverse/cases.h"
#include "ops/kit/builtins.h"

namespace oarlock {
namespace determinants {
namespace {

using inversion::Flaw;

void cases(std::string_view op, DType dtype, const VisitCase& visit) {
  for (const inversion::MatrixSetup& setup :
       op == "slogdet_backward"
           ? inversion::factor_table()
           : inversion::factor_table({Flaw::kScaled, Flaw::kHuge, Flaw::kDependent})) {
    // Those cofactors overflow, or are large sums that cancel.
    if (op == "det_backward" && setup.flaw != Flaw::kNone && setup.n > 3) continue;
    Case made{setup.name(), Request(op)};
    made.request.input("a", add_matrices(made, setup, dtype, /*spoiled=*/true));
    const auto weight = [](int64_t flat) { return flat / 2 % 3 == 2 ? 0 : 1.5 - double(flat % 2); };
    if (op == "det_backward") {
      made.request.input("grad", made.fill(dtype, setup.batch, Layout::kPadded, weight));
    } else if (op == "slogdet_backward") {
      made.request.input("grad_logabsdet",
                         made.fill(real_type(dtype), setup.batch, Layout::kPadded, weight));
    }
    // Each pivot brings an error of its own.
    made.condition = 2 + static_cast<double>(setup.n) / 8;
    visit(made);
  }
}

}  // namespace
}  // namespace determinants

void define_determinant(Builtins& ops) {
  const auto define = [&](const char* name) {
    ops.implement(name, {.dtypes = inversion::inexact_types(),
                         .reference = factors::reference,
                         .cases = determinants::cases});
    return ops.define(name)
        .input("a", "..., n, n", trait::kFromIntegers)
        .size("n", "order", inversion::kMaxOrder);
  };
  define("det")
      .output("det", "...")
      .backward("det_backward")
      .formula("tangent_det", "total(conj(det_backward(a, ones(det))) * tangent_a)");
  define("det_backward")
      .input("grad", "...")
      .output("da", "..., n, n")
      .formula("dgrad", "total(conj(det_backward(a, ones(grad))) * grad_da)")
      .formula("da",
               "each(conj(trace(solve_ex(a, grad_da)))) * da - da @ adjoint(solve_ex(a, grad_da))")
      .formula("tangent_da", "det_backward(a, tangent_grad)")
      .formula("tangent_da",
               "each(conj(trace(solve_ex(a, tangent_a)))) * da - "
               "da @ adjoint(solve_ex(a, tangent_a))");
  define("slogdet")
      .output("sign", "...")
      .output("logabsdet", "...", trait::kReal)
      .backward("slogdet_backward")
      .formula("da",
               "each(imaginary(conj(finite(sign)) * grad_sign)) * "
               "finite(slogdet_backward(a, ones(logabsdet)))")
      .formula("tangent_sign", "sign * imaginary(trace(solve_ex(a, tangent_a)))")
      .formula("tangent_logabsdet", "trace(solve_ex(a, tangent_a))");
  define("slogdet_backward")
      .input("grad_logabsdet", "...", trait::kReal)
      .output("da", "..., n, n")
      .formula("dgrad_logabsdet", "trace(solve_ex(a, grad_da))")
      .formula("da", "-da @ adjoint(solve_ex(a, grad_da))")
      .formula("tangent_da", "slogdet_backward(a, tangent_grad_logabsdet)")
      .formula("tangent_da", "-da @ adjoint(solve_ex(a, tangent_a))");
}

Tensor det(const TensorView& a) {
  return Request("det").input("a", a).call()[0];
}

Tensor det_backward(const TensorView& grad, const TensorView& a) {
  return Request("det_backward").input("a", a).input("grad", grad).call()[0];
}

SlogdetResults slogdet(const TensorView& a) {
  const std::vector<Tensor> results = Request("slogdet").input("a", a).call();
  return {results[0], results[1]};
}

Tensor slogdet_backward(const TensorView& grad_logabsdet, const TensorView& a) {
  return Request("slogdet_backward")
      .input("a", a)
      .input("grad_logabsdet", grad_logabsdet)
      .call()[0];
}

}  // namespace oarlock
