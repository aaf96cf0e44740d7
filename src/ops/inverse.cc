// The inverse, its form with verdicts, and its gradient.
#include "oarlock/inverse.h"

#include <cmath>
#include <limits>

#include "base/memory.h"
#include "ops/inverse/problem.h"
#include "ops/inverse/second_look/pool_team.h"
#include "ops/kit/builtins.h"
#include "ops/kit/case.h"

namespace oarlock {
namespace inversion {
namespace {

// A matrix of this order is 4 TiB, and its rows are still counted exactly by a float.
constexpr int64_t kMaxOrder = int64_t{1} << 20;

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
    problem.record(
        index, second_look::look_again(second_look::PoolTeam{1}, problem.input(index, copy.data()),
                                       problem.output(index), lines.data(), wides.data()));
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
}

// The cases are small enough to run under an emulator.

enum class Flaw {
  kNone,
  kScaled,     ///< columns so far apart in size that rcond is far below epsilon
  kHuge,       ///< entries so large that the inverse is nearly subnormal
  kDependent,  ///< a column that is the sum of two others, which rounding hides from elimination
};

struct InverseSetup {
  Dims batch;
  int64_t n = 0;
  Layout layout = Layout::kRowMajor;
  Flaw flaw = Flaw::kNone;
};

std::vector<InverseSetup> inverse_table() {
  std::vector<InverseSetup> table;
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

void add_flaw(const MutableTensorView& reals, const InverseSetup& setup, int64_t parts) {
  const int64_t n = setup.n;
  const int top = reals.dtype() == kFloat32 ? 124 : 1020;
  for (int64_t flat = 0, count = reals.size(); flat < count; ++flat) {
    const int64_t column = flat / parts % n;
    double value = value_at(reals, flat);
    if (setup.flaw == Flaw::kScaled) value = std::ldexp(value, top / 3 * (int(column % 3) - 1));
    if (setup.flaw == Flaw::kHuge) value = std::ldexp(value, top);
    if (setup.flaw == Flaw::kDependent) {
      value = column == n / 2 + 1
                  ? value_at(reals, flat - parts) + value_at(reals, flat - column * parts)
                  : std::round(value * 1000);
    }
    set_value(reals, flat, value);
  }
}

/// Noise, plus one large entry in each row and column, so that every step has to find its pivot.
/// Of each four matrices, `spoiled` gives one a column of zeros, one a NaN and one an infinity.
TensorView add_matrices(Case& made, const InverseSetup& setup, DType dtype, bool spoiled) {
  const int64_t n = setup.n;
  const GuardedTensor tensor(dtype, setup.batch + Dims{n, n}, setup.layout);
  const MutableTensorView reals = as_reals(tensor.view);
  const int64_t parts = reals.rank() - tensor.view.rank() + 1;
  Random random(n + made.memory.size());
  std::vector<int64_t> large(n);
  for (int64_t matrix = 0, flat = 0; matrix < element_count(setup.batch); ++matrix) {
    for (int64_t row = 0; row < n; ++row) {
      large[row] = row;
      std::swap(large[row], large[static_cast<int64_t>(random.fraction() * double(row + 1))]);
    }
    for (int64_t place = 0; place < n * n * parts; ++place, ++flat) {
      const int64_t row = place / parts / n;
      const int64_t column = place / parts % n;
      double value = random.value() / (4 * std::sqrt(n));
      if (column == large[row] && place % parts == row % parts) value += row % 3 == 0 ? -1 : 1;
      if (spoiled && setup.flaw == Flaw::kNone && column == large[0]) {
        if (matrix % 4 == 1) value = 0;
        if (matrix % 4 == 2 && row == n / 2) value = std::numeric_limits<double>::quiet_NaN();
        if (matrix % 4 == 3 && row == n / 3) value = std::numeric_limits<double>::infinity();
      }
      set_value(reals, flat, value);
    }
  }
  if (setup.flaw != Flaw::kNone) add_flaw(reals, setup, parts);
  made.memory.push_back(tensor.memory);
  return tensor.view;
}

void cases(std::string_view op, DType dtype, const VisitCase& visit) {
  const bool is_backward = op == "inverse_backward";
  const bool has_verdicts = op == "inverse_ex";
  std::vector<InverseSetup> table = inverse_table();
  for (const Flaw flaw : {Flaw::kScaled, Flaw::kHuge, Flaw::kDependent}) {
    if (is_backward || (flaw == Flaw::kDependent && !has_verdicts)) continue;
    for (const int64_t n : {3, 6, 13, 35}) {
      table.push_back({{2}, n, Layout::kPadded, flaw});
    }
  }
  for (const InverseSetup& setup : table) {
    Case made{concat(setup.batch + Dims{setup.n, setup.n}, ", layout ",
                     static_cast<int>(setup.layout), ", flaw ", static_cast<int>(setup.flaw)),
              Request(op)};
    made.request.input(is_backward ? "y" : "a", add_matrices(made, setup, dtype, has_verdicts));
    if (is_backward) made.request.input("grad", add_matrices(made, setup, dtype, false));
    visit(made);
  }
}

}  // namespace
}  // namespace inversion

void define_inverse(Builtins& ops) {
  using namespace inversion;
  const std::vector dtypes{kFloat32, kFloat64, kComplex64, kComplex128};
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
        .backward("inverse_backward");
    ops.implement(name, {.dtypes = dtypes, .reference = forward, .cases = cases});
  }
  ops.find("inverse_ex")
      .output<int32_t>("info", "...")
      .output("rcond", "...", trait::kReal)
      .formula("da", "each(-grad_rcond * rcond) * norm_slope(a)")
      .formula("da", "inverse_backward(y, each(-grad_rcond * rcond) * norm_slope(y))");
  ops.define("inverse_backward")
      .input("y", "..., n, n")
      .input("grad", "..., n, n")
      .size("n", "order", kMaxOrder)
      .output("da", "..., n, n")
      .formula("dy", "-(grad @ adjoint(grad_da @ y) + adjoint(y @ grad_da) @ grad)")
      .formula("dgrad", "-(y @ grad_da @ y)");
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
