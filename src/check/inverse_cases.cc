// The table of cases for the inverse. They are small enough to run under an emulator.
#include <cmath>
#include <limits>

#include "base/message.h"
#include "check/case.h"
#include "core/layout.h"

namespace oarlock::check {
namespace {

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
    double value = get(reals, flat);
    if (setup.flaw == Flaw::kScaled) value = std::ldexp(value, top / 3 * (int(column % 3) - 1));
    if (setup.flaw == Flaw::kHuge) value = std::ldexp(value, top);
    if (setup.flaw == Flaw::kDependent) {
      value = column == n / 2 + 1 ? get(reals, flat - parts) + get(reals, flat - column * parts)
                                  : std::round(value * 1000);
    }
    set(reals, flat, value);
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
      set(reals, flat, value);
    }
  }
  if (setup.flaw != Flaw::kNone) add_flaw(reals, setup, parts);
  made.memory.push_back(tensor.memory);
  return tensor.view;
}

void visit_inverse_cases(DType dtype, int inputs, bool spoiled, std::initializer_list<Flaw> flaws,
                         const std::function<void(const Case&)>& visit) {
  std::vector<InverseSetup> table = inverse_table();
  for (const Flaw flaw : flaws) {
    for (const int64_t n : {3, 6, 13, 35}) {
      table.push_back({{2}, n, Layout::kPadded, flaw});
    }
  }
  for (const InverseSetup& setup : table) {
    Case made{
        .name = concat(setup.batch + Dims{setup.n, setup.n}, ", layout ",
                       static_cast<int>(setup.layout), ", flaw ", static_cast<int>(setup.flaw)),
        .arguments = {},
        .memory = {}};
    for (int input = 0; input < inputs; ++input) {
      made.arguments.inputs.emplace_back(add_matrices(made, setup, dtype, spoiled));
    }
    visit(made);
  }
}

}  // namespace

void inverse_cases(DType dtype, const std::function<void(const Case&)>& visit) {
  visit_inverse_cases(dtype, 1, /*spoiled=*/false, {Flaw::kScaled, Flaw::kHuge}, visit);
}

void inverse_ex_cases(DType dtype, const std::function<void(const Case&)>& visit) {
  visit_inverse_cases(dtype, 1, /*spoiled=*/true, {Flaw::kScaled, Flaw::kHuge, Flaw::kDependent},
                      visit);
}

void inverse_backward_cases(DType dtype, const std::function<void(const Case&)>& visit) {
  visit_inverse_cases(dtype, 2, /*spoiled=*/false, {}, visit);
}

}  // namespace oarlock::check
