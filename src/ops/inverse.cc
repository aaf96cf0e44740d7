// The inverse, its form with verdicts, and its gradient.
#include "oarlock/inverse.h"

#include <limits>

#include "base/memory.h"
#include "ops/inverse/cases.h"
#include "ops/inverse/problem.h"
#include "ops/inverse/second_look/pool_team.h"
#include "ops/kit/builtins.h"

namespace oarlock {
namespace inversion {
namespace {

// The reference is the second look, which other kernels take only when in doubt.

template <class T>
void invert(Call& call) {
  const Problem<T> problem(call);
  const int64_t n = problem.a.n;
  if (problem.y.view.size() == 0) return problem.record_all_as_empty();
  const Buffer<T> copy(n, n);
  const Buffer<second_look::Line> lines(n);
  const Buffer<second_look::Wide> wides(second_look::count_wides(static_cast<int>(n), kPartsOf<T>));
  for (int64_t index = 0; index < problem.a.batch.count(); ++index) {
    problem.record(index, second_look::look_again(
                              second_look::PoolTeam{1}, problem.a.matrix(index, copy.data()),
                              problem.y.matrix(index), lines.data(), wides.data()));
  }
}

/// to(row, column) = the sum over k of a(row, k) * b(k, column).
template <class T, class A, class B>
void multiply(int64_t n, const A& a, const B& b, T* to) {
  for (int64_t row = 0; row < n; ++row) {
    for (int64_t column = 0; column < n; ++column) {
      T sum = 0;
      for (int64_t k = 0; k < n; ++k) {
        sum += a(row, k) * b(k, column);
      }
      to[row * n + column] = sum;
    }
  }
}

template <class T>
void differentiate(Call& call) {
  const BackwardProblem<T> problem(call);
  if (problem.da.view.size() == 0) return;
  const int64_t n = problem.y.n;
  const Buffer<T> y(n, n);
  const Buffer<T> grad(n, n);
  const Buffer<T> product(n, n);
  const auto adjoint = [&](int64_t i, int64_t j) { return conjugate(y[j * n + i]); };
  const auto minus_grad = [&](int64_t i, int64_t j) { return -grad[i * n + j]; };
  const auto first_product = [&](int64_t i, int64_t j) { return product[i * n + j]; };
  for (int64_t index = 0; index < problem.y.batch.count(); ++index) {
    problem.y.read(index, 1, y.data());
    problem.grad.read(index, 1, grad.data());
    multiply(n, minus_grad, adjoint, product.data());
    multiply(n, adjoint, first_product, grad.data());
    problem.da.write(index, 1, grad.data());
  }
  clear_where_zero(problem.grad, problem.da);
}

// The cases are small enough to run under an emulator.

std::vector<MatrixSetup> inverse_table() {
  std::vector<MatrixSetup> table;
  // Every order around those where one kernel gives way to the next, and then a few tiles and
  // panels.
  for (int64_t n = 0; n <= 36; ++n) {
    table.push_back({{n <= 9 ? 19 : 4}, n});
    table.push_back({{}, n, Layout::kPadded});
  }
  for (const int64_t n : {47, 65, 141}) {
    table.push_back({{n < 100 ? 4 : 1}, n});
  }
  for (const Dims& batch : {Dims{0}, Dims{2, 0}, Dims{16}, Dims{64}, Dims{2, 1, 9}, Dims{1100}}) {
    table.push_back({batch, 2});
    table.push_back({batch, batch[0] > 100 ? 1 : 5});
  }
  for (const Layout layout : {Layout::kPadded, Layout::kInterleaved, Layout::kTransposed,
                              Layout::kReversed, Layout::kRepeated}) {
    for (const int64_t n : {1, 3, 7, 29}) {
      table.push_back({{2, 2}, n, layout});
    }
  }
  return table;
}

void cases(std::string_view op, DType dtype, const VisitCase& visit) {
  const bool is_backward = op == "inverse_backward";
  const bool has_verdicts = op == "inverse_ex";
  std::vector<MatrixSetup> table = inverse_table();
  for (const Flaw flaw : {Flaw::kScaled, Flaw::kHuge, Flaw::kDependent}) {
    if (is_backward || (flaw == Flaw::kDependent && !has_verdicts)) continue;
    for (const int64_t n : {3, 6, 13, 35}) {
      table.push_back({{2}, n, Layout::kPadded, flaw});
    }
  }
  for (const MatrixSetup& setup : table) {
    Case made{setup.name(), Request(op)};
    made.request.input(is_backward ? "y" : "a", add_matrices(made, setup, dtype, has_verdicts));
    if (is_backward) made.request.input("grad", add_matrices(made, setup, dtype, false));
    visit(made);
  }
  for (const int64_t n : {3, 35, 70}) {
    if (!is_backward) break;
    Case made{concat("zero gradients, order ", n), Request(op)};
    const auto value = [](int64_t) { return std::numeric_limits<double>::quiet_NaN(); };
    made.request.input("y", made.fill(dtype, {2, n, n}, Layout::kRowMajor, value))
        .input("grad", add_gradient(made, dtype, {2}, {n, n}, Layout::kPadded));
    visit(made);
  }
}

}  // namespace
}  // namespace inversion

void define_inverse(Builtins& ops) {
  using namespace inversion;
  const std::vector dtypes = inexact_types();
  const auto forward = [](Call& call) {
    visit_inexact(call.dtype, [&]<class T>(T) { invert<T>(call); });
  };
  const auto backward = [](Call& call) {
    visit_inexact(call.dtype, [&]<class T>(T) { differentiate<T>(call); });
  };
  for (const char* name : {"inverse", "inverse_ex"}) {
    ops.define(name)
        .input("a", "..., n, n", trait::kFromIntegers)
        .size("n", "order", kMaxOrder)
        .output("y", "..., n, n")
        .backward("inverse_backward")
        .formula("tangent_y", "-(y @ tangent_a @ y)");
    ops.implement(name, {.dtypes = dtypes, .reference = forward, .cases = cases});
  }
  ops.find("inverse_ex")
      .output<int32_t>("info", "...")
      .output("rcond", "...", trait::kReal)
      .formula("da", "each(-grad_rcond * finite(rcond)) * finite(norm_slope(a))")
      .formula("da",
               "inverse_backward(y, each(-grad_rcond * finite(rcond)) * finite(norm_slope(y)))")
      .formula("tangent_rcond",
               "rcond * total(conj(norm_slope(y)) * (y @ tangent_a @ y) - "
               "conj(norm_slope(a)) * tangent_a)");
  ops.define("inverse_backward")
      .input("y", "..., n, n")
      .input("grad", "..., n, n")
      .size("n", "order", kMaxOrder)
      .output("da", "..., n, n")
      .formula("dy", "-(grad @ adjoint(grad_da @ y) + adjoint(y @ grad_da) @ grad)")
      .formula("dgrad", "-(y @ grad_da @ y)")
      .formula("tangent_da", "inverse_backward(y, tangent_grad)")
      .formula(
          "tangent_da",
          "-(adjoint(tangent_y) @ grad @ adjoint(y) + adjoint(y) @ grad @ adjoint(tangent_y))");
  ops.implement("inverse_backward", {.dtypes = dtypes, .reference = backward, .cases = cases});
}

Tensor inverse(const TensorView& a) {
  return Request("inverse").input("a", a).call()[0];
}

void inverse_into(const MutableTensorView& y, const TensorView& a) {
  Request("inverse").input("a", a).evaluate({y});
}

InverseResults<Tensor> inverse_ex(const TensorView& a) {
  const std::vector<Tensor> results = Request("inverse_ex").input("a", a).call();
  return {results[0], results[1], results[2]};
}

void inverse_ex_into(const InverseResults<MutableTensorView>& results, const TensorView& a) {
  Request("inverse_ex").input("a", a).evaluate({results.inverse, results.info, results.rcond});
}

Tensor inverse_backward(const TensorView& grad, const TensorView& y) {
  return Request("inverse_backward").input("y", y).input("grad", grad).call()[0];
}

void inverse_backward_into(const MutableTensorView& da, const TensorView& grad,
                           const TensorView& y) {
  Request("inverse_backward").input("y", y).input("grad", grad).evaluate({da});
}

}  // namespace oarlock
