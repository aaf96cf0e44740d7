#include "ops/inverse/cases.h"

#include <cmath>
#include <limits>

#include "base/message.h"
#include "core/layout.h"
#include "core/numbers.h"

namespace oarlock::inversion {
namespace {

void add_flaw(const MutableTensorView& reals, const MatrixSetup& setup, int64_t parts) {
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

}  // namespace

std::string MatrixSetup::name() const {
  return concat(batch + Dims{n, n}, ", layout ", static_cast<int>(layout), ", flaw ",
                static_cast<int>(flaw));
}

MutableTensorView add_matrices(Case& made, const MatrixSetup& setup, DType dtype, bool spoiled) {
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

std::vector<MatrixSetup> factor_table(std::initializer_list<Flaw> flaws) {
  std::vector<MatrixSetup> table{{{0}, 3}, {{2, 0}, 3}, {{2, 1, 9}, 2}, {{600}, 3}, {{}, 4}};
  for (const int64_t n : {0, 1, 2, 3, 4, 5, 6, 7, 9, 10, 14, 15, 16, 19, 20, 22, 23, 32, 37}) {
    table.push_back({{n <= 9 ? 19 : 4}, n});
  }
  table.push_back({{2}, 66, Layout::kPadded});
  table.push_back({{}, 139});
  for (const Layout layout :
       {Layout::kInterleaved, Layout::kTransposed, Layout::kReversed, Layout::kRepeated}) {
    for (const int64_t n : {3, 25}) {
      table.push_back({{2, 2}, n, layout});
    }
  }
  for (const Flaw flaw : flaws) {
    for (const int64_t n : {3, 13, 27}) {
      table.push_back({{2}, n, Layout::kPadded, flaw});
    }
  }
  return table;
}

TensorView add_noise(Case& made, DType dtype, const Dims& shape, Layout layout) {
  Random random(made.memory.size());
  return made.fill(dtype, shape, layout, [&](int64_t) { return random.value(); });
}

TensorView add_gradient(Case& made, DType dtype, const Dims& batch, const Dims& each,
                        Layout layout) {
  const int64_t reals = element_count(each) * (is_complex(dtype) ? 2 : 1);
  Random random(made.memory.size());
  return made.fill(dtype, batch + each, layout,
                   [&](int64_t flat) { return flat / reals % 2 == 0 ? random.value() : 0; });
}

}  // namespace oarlock::inversion
