#include "oarlock/squares.h"

#include <cmath>

#include "base/message.h"
#include "ops/kit/builtins.h"
#include "ops/kit/case.h"

namespace oarlock {
namespace squares {
namespace {

void reference(Call& call) {
  const TensorView& x = call.input("x");
  const MutableTensorView y = call.output("y");
  const int64_t entries = call.size("M") * call.size("N");
  for (int64_t matrix = 0; matrix < y.size(); ++matrix) {
    double sum = 0;
    for (int64_t entry = 0; entry < entries; ++entry) {
      sum += std::pow(value_at(x, matrix * entries + entry), 2);
    }
    set_value(y, matrix, sum);
  }
}

void cases(std::string_view op, DType dtype, const VisitCase& visit) {
  for (const Dims& shape : {Dims{1, 1}, Dims{0, 2, 2}, Dims{2, 0, 3}, Dims{2, 3, 5, 7}}) {
    for (const Layout layout : {Layout::kRowMajor, Layout::kPadded, Layout::kTransposed}) {
      Case made{concat(shape, ", layout ", static_cast<int>(layout)), Request(op)};
      Random random(1);
      const auto draw = [&](int64_t) { return random.value(); };
      made.request.input("x", made.fill(dtype, shape, layout, draw));
      visit(made);
    }
  }
}

}  // namespace
}  // namespace squares

void define_squares(Builtins& ops) {
  ops.define("sum_of_squares")
      .input("x", "..., M, N")
      .output("y", "...")
      .formula("dx", "2 * x * each(grad)");
  ops.implement(
      "sum_of_squares",
      {.dtypes = {kFloat32, kFloat64}, .reference = squares::reference, .cases = squares::cases});
}

Tensor sum_of_squares(const TensorView& x) {
  return Request("sum_of_squares").input("x", x).call()[0];
}

}  // namespace oarlock
