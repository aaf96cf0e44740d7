// Cholesky's factors, their form with verdicts, and their gradient.
#include "oarlock/cholesky.h"

#include <cmath>
#include <limits>

#include "ops/factors/systems.h"
#include "ops/inverse/cases.h"
#include "ops/kit/builtins.h"

namespace oarlock {
namespace hermitian {
namespace {

using inversion::Flaw;
using inversion::MatrixSetup;

/// A part of an entry below the diagonal or on it. Of each four matrices, `spoiled` makes one
/// indefinite, and gives one a NaN and one an infinity.
double lower_value(const MatrixSetup& setup, const Dims& place, bool spoiled, Random& random) {
  const int64_t row = place[1];
  const int64_t column = place[2];
  if (setup.flaw == Flaw::kDependent) {
    // The last row repeats the one before it, which rounding hides.
    const auto own = [&](int64_t line) { return std::min(line, setup.n - 2); };
    const auto root = static_cast<double>(own(column) + 1);
    return place[3] == 0 ? root * 3 + (own(row) == own(column) ? 7 : 0) : 0;
  }
  if (spoiled && setup.flaw == Flaw::kNone && row == setup.n / 2 && place[3] == 0) {
    if (place[0] % 4 == 1 && column == row) return -1;
    if (place[0] % 4 == 2 && column == 0) return std::numeric_limits<double>::quiet_NaN();
    if (place[0] % 4 == 3 && column == row) return std::numeric_limits<double>::infinity();
  }
  if (row == column) return place[3] == 0 ? 1 + random.fraction() : 0;
  return random.value() / (4 * std::sqrt(setup.n));
}

void cases(std::string_view op, DType dtype, const VisitCase& visit) {
  const bool is_backward = op == "cholesky_backward";
  const int64_t parts = is_complex(dtype) ? 2 : 1;
  const int top = real_type(dtype) == kFloat32 ? 60 : 508;
  for (const MatrixSetup& setup :
       op == "cholesky_ex" ? inversion::factor_table({Flaw::kScaled, Flaw::kHuge, Flaw::kDependent})
                           : inversion::factor_table()) {
    Case made{setup.name(), Request(op)};
    const Dims each{setup.n, setup.n};
    Random random(setup.n);
    const auto shift_of = [&](int64_t line) {
      if (setup.flaw == Flaw::kScaled) return top * (static_cast<int>(line % 3) - 1);
      return setup.flaw == Flaw::kHuge ? top : 0;
    };
    const auto value = [&](int64_t flat) {
      const Dims place = index_of(flat, {element_count(setup.batch), setup.n, setup.n, parts});
      if (place[2] > place[1]) return is_backward ? 0 : std::numeric_limits<double>::quiet_NaN();
      return std::ldexp(lower_value(setup, place, op != "cholesky", random),
                        shift_of(place[1]) + shift_of(place[2]));
    };
    made.request.input(is_backward ? "factor" : "a",
                       made.fill(dtype, setup.batch + each, setup.layout, value));
    if (is_backward) {
      made.request.input("grad",
                         inversion::add_gradient(made, dtype, setup.batch, each, setup.layout));
      made.condition = 2 + static_cast<double>(setup.n) / 16;
    }
    visit(made);
  }
}

}  // namespace
}  // namespace hermitian

void define_cholesky(Builtins& ops) {
  const auto define = [&](const char* name) {
    ops.implement(name, {.dtypes = inversion::inexact_types(),
                         .reference = factors::reference,
                         .cases = hermitian::cases});
    return ops.define(name);
  };
  for (const char* name : {"cholesky", "cholesky_ex"}) {
    define(name)
        .input("a", "..., n, n", trait::kFromIntegers)
        .size("n", "order", inversion::kMaxOrder)
        .output("factor", "..., n, n")
        .backward("cholesky_backward")
        .formula("tangent_factor",
                 "factor @ half_lower(hermitian(solve_ex(factor, adjoint(solve_ex(factor, "
                 "tangent_a)))))");
  }
  ops.find("cholesky_ex").output<int32_t>("info", "...");
  define("cholesky_backward")
      .input("factor", "..., n, n")
      .input("grad", "..., n, n")
      .size("n", "order", inversion::kMaxOrder)
      .output("da", "..., n, n")
      .formula(
          "dgrad",
          "factor @ half_lower(hermitian(solve_ex(factor, adjoint(solve_ex(factor, grad_da)))))")
      .formula("dfactor",
               "grad @ adjoint(half_lower(hermitian(solve_ex(factor, adjoint(solve_ex(factor, "
               "grad_da))))))")
      .formula("dfactor", "-2 * adjoint(solve_ex(factor, hermitian(grad_da) @ da))")
      .formula("tangent_da", "cholesky_backward(factor, tangent_grad)")
      .formula("tangent_da",
               "hermitian(solve_ex(adjoint(factor), adjoint(solve_ex(adjoint(factor), "
               "half_lower(adjoint(tangent_factor) @ grad)) - 2 * da @ tangent_factor)))");
}

Tensor cholesky(const TensorView& a) {
  return Request("cholesky").input("a", a).call()[0];
}

CholeskyResults cholesky_ex(const TensorView& a) {
  const std::vector<Tensor> results = Request("cholesky_ex").input("a", a).call();
  return {results[0], results[1]};
}

Tensor cholesky_backward(const TensorView& grad, const TensorView& factor) {
  return Request("cholesky_backward").input("factor", factor).input("grad", grad).call()[0];
}

}  // namespace oarlock
