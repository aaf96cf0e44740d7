// Linear systems, their form with verdicts, and their gradients.
#include "oarlock/solve.h"

#include "base/message.h"
#include "ops/factors/systems.h"
#include "ops/inverse/cases.h"
#include "ops/kit/builtins.h"

namespace oarlock {
namespace solving {
namespace {

using inversion::Flaw;
using inversion::MatrixSetup;

constexpr int64_t kMaxColumns = int64_t{1} << 30;

void cases(std::string_view op, DType dtype, const VisitCase& visit) {
  const auto add = [&](const MatrixSetup& setup, const Dims& batch, int64_t k) {
    Case made{concat(setup.name(), ", b ", batch + Dims{setup.n, k}), Request(op)};
    const Dims each{setup.n, k};
    made.request.input("a", add_matrices(made, setup, dtype, op != "solve"));
    const TensorView noise = inversion::add_noise(made, dtype, batch + each, setup.layout);
    made.request.input(op == "solve_backward" ? "x" : "b", noise);
    if (op == "solve_backward") {
      made.request.input("grad", inversion::add_gradient(made, dtype, batch, each, setup.layout));
    }
    made.condition = 2 + static_cast<double>(setup.n) / 16;
    visit(made);
  };
  const std::vector<MatrixSetup> table =
      op == "solve_ex" ? inversion::factor_table({Flaw::kScaled, Flaw::kHuge, Flaw::kDependent})
                       : inversion::factor_table();
  for (const MatrixSetup& setup : table) {
    add(setup, setup.batch, setup.n % 3 == 1 ? 5 : 1);
  }
  for (const int64_t k : {0, 2, 16, 53}) {
    add({{4}, 3}, {4}, k);
    add({{}, 24}, {3}, k);
  }
  add({{}, 75}, {}, 50);
  add({{2, 1}, 5}, {2, 3}, 2);
  if (op != "solve_backward") add({{4}, 5}, {}, 1);
}

/// A vector as a matrix of one column.
TensorView as_columns(const TensorView& b) {
  return b.rank() == 1 ? b.with_layout({b.shape()[0], 1}, {b.strides()[0], 1}) : b;
}

std::vector<Tensor> call(const char* op, const TensorView& a, const TensorView& b) {
  std::vector<Tensor> results = Request(op).input("a", a).input("b", as_columns(b)).call();
  MutableTensorView& x = results[0];
  if (b.rank() == 1) x = x.with_layout(leading_dims(x.shape(), 1), leading_dims(x.strides(), 1));
  return results;
}

}  // namespace
}  // namespace solving

void define_solve(Builtins& ops) {
  constexpr auto kOperand = trait::kFromIntegers | trait::kBroadcasts;
  const auto define = [&](const char* name, std::vector<std::string> skips = {}) {
    ops.implement(name, {.dtypes = inversion::inexact_types(),
                         .reference = factors::reference,
                         .cases = solving::cases,
                         .skips = std::move(skips)});
    return ops.define(name)
        .input("a", "..., n, n", kOperand)
        .size("n", "order", inversion::kMaxOrder);
  };
  for (const char* name : {"solve", "solve_ex"}) {
    define(name)
        .input("b", "..., n, k", kOperand)
        .size("k", "number of columns", solving::kMaxColumns)
        .output("x", "..., n, k")
        .backward("solve_backward")
        .formula("tangent_x", "solve_ex(a, tangent_b)")
        .formula("tangent_x", "-solve_ex(a, tangent_a @ x)");
  }
  ops.find("solve_ex").output<int32_t>("info", "...");
  define("solve_backward", {"da=None"})
      .input("x", "..., n, k")
      .input("grad", "..., n, k")
      .size("k", "number of columns", solving::kMaxColumns)
      .output("da", "..., n, n")
      .output("db", "..., n, k")
      .formula("dgrad", "solve_ex(a, grad_db)")
      .formula("dgrad", "-solve_ex(a, grad_da @ x)")
      .formula("da", "-solve_ex(adjoint(a), grad) @ adjoint(solve_ex(a, grad_db))")
      .formula("da", "solve_ex(adjoint(a), grad) @ adjoint(solve_ex(a, grad_da @ x))")
      .formula("dx", "-adjoint(grad_da) @ solve_ex(adjoint(a), grad)")
      .formula("tangent_db", "solve_ex(adjoint(a), tangent_grad)")
      .formula("tangent_db", "-solve_ex(adjoint(a), adjoint(solve_ex(a, tangent_a)) @ grad)")
      .formula("tangent_da", "solve_backward(a, x, tangent_grad)")
      .formula("tangent_da", "solve_backward(a, tangent_x, grad)")
      .formula("tangent_da", "-solve_backward(a, x, adjoint(solve_ex(a, tangent_a)) @ grad)");
}

Tensor solve(const TensorView& a, const TensorView& b) {
  return solving::call("solve", a, b)[0];
}

SolveResults solve_ex(const TensorView& a, const TensorView& b) {
  const std::vector<Tensor> results = solving::call("solve_ex", a, b);
  return {results[0], results[1]};
}

SolveGradients solve_backward(const TensorView& grad, const TensorView& a, const TensorView& x) {
  const std::vector<Tensor> results =
      Request("solve_backward").input("a", a).input("x", x).input("grad", grad).call();
  return {results[0], results[1]};
}

}  // namespace oarlock
