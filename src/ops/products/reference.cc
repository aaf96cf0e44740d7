// Cell by cell, in double. Unlike the tuned kernels, these cost rows x columns.
#include "ops/products/reference.h"

#include <algorithm>
#include <cmath>

#include "base/parallel.h"
#include "core/numbers.h"
#include "ops/elementwise/cells.h"
#include "ops/products/shapes.h"

namespace oarlock::products {
namespace {

using elementwise::Cell;
using elementwise::Cells;

Cells cells_of(const Call& call, const char* name) {
  return {{call.op.name, name}, call.array(name), call.dtype};
}

Cells emptied(Cells cells) {
  for (Cell& cell : cells.all) {
    cell = {cell.is_stored};
  }
  return cells;
}

/// Zeros at the cells that the result stores.
Cells frame_of_product(const Call& call) {
  if (place_of(call.op.inputs, "s")) {
    return emptied({{call.op.name, "s"}, call.array("s"), kComplex128});
  }
  Cells dense(product_shape(call.array("a").shape(), call.array("b").shape()));
  std::ranges::fill(dense.all, Cell{true});
  return dense;
}

/// Real numbers stay out of complex arithmetic, which would turn their infinities into NaN.
std::complex<double> times(const Call& call, std::complex<double> x, std::complex<double> y) {
  return is_complex(call.dtype) ? x * y : x.real() * y.real();
}

/// Calls `visit` with the places in a, b and the result of each term whose three cells are stored.
template <class Visit>
void for_each_term(const Cells& a, const Cells& b, const Cells& out, const Visit& visit) {
  const int64_t inner = b.shape[0];
  const int64_t columns = b.shape.size() == 2 ? b.shape[1] : 1;
  for (int64_t cell = 0; cell < std::ssize(out.all); ++cell) {
    if (cell % columns == 0) stop_if_interrupted();
    for (int64_t step = 0; out.all[cell].is_stored && step < inner; ++step) {
      const int64_t in_a = cell / columns * inner + step;
      const int64_t in_b = step * columns + cell % columns;
      if (a.all[in_a].is_stored && b.all[in_b].is_stored) visit(in_a, in_b, cell);
    }
  }
}

/// Adds to the cells' values, and carries each one's rounding error into its next term, as Kahan
/// does. Otherwise a long sum would be worse than the tuned kernels' in float64.
class CellSums {
 public:
  explicit CellSums(Cells& cells) : cells_(cells), lost_(cells.all.size()) {}

  void add(int64_t cell, std::complex<double> term) {
    std::complex<double>& sum = cells_.all[cell].value;
    const std::complex<double> before = sum;
    term += lost_[cell];
    sum += term;
    const bool is_finite = std::isfinite(sum.real()) && std::isfinite(sum.imag());
    lost_[cell] = is_finite ? term - (sum - before) : 0;
  }

 private:
  Cells& cells_;
  std::vector<std::complex<double>> lost_;
};

void deliver(Call& call, const char* name, const Cells& cells) {
  call.result(name).array = cells.to_array(call.result(name).type);
}

}  // namespace

void reference_product(Call& call) {
  Cells out = frame_of_product(call);
  const Cells a = cells_of(call, "a");
  const Cells b = cells_of(call, "b");
  CellSums sums(out);
  for_each_term(a, b, out, [&](int64_t in_a, int64_t in_b, int64_t cell) {
    out.all[cell].whole += a.all[in_a].whole * b.all[in_b].whole;
    sums.add(cell, times(call, a.all[in_a].value, b.all[in_b].value));
  });
  deliver(call, "out", out);
}

void reference_product_backward(Call& call) {
  const Cells out = frame_of_product(call);
  const Cells a = cells_of(call, "a");
  const Cells b = cells_of(call, "b");
  const Cells grad = cells_of(call, "grad");
  Cells da = emptied(a);
  Cells db = emptied(b);
  CellSums of_a(da);
  CellSums of_b(db);
  for_each_term(a, b, out, [&](int64_t in_a, int64_t in_b, int64_t cell) {
    of_a.add(in_a, times(call, grad.all[cell].value, std::conj(b.all[in_b].value)));
    of_b.add(in_b, times(call, grad.all[cell].value, std::conj(a.all[in_a].value)));
  });
  deliver(call, "da", da);
  deliver(call, "db", db);
}

void reference_sum(Call& call) {
  const Cells a = cells_of(call, "a");
  const BroadcastIndex place(summed_shape(call), a.shape);
  Cells out(call.result("out").type.shape);
  CellSums sums(out);
  for (int64_t cell = 0; cell < std::ssize(a.all); ++cell) {
    out.all[place(cell)].whole += a.all[cell].whole;
    sums.add(place(cell), a.all[cell].value);
  }
  deliver(call, "out", out);
}

void reference_sum_backward(Call& call) {
  Cells da = cells_of(call, "a");
  const Cells grad = cells_of(call, "grad");
  const BroadcastIndex place(summed_shape(call), da.shape);
  for (int64_t cell = 0; cell < std::ssize(da.all); ++cell) {
    da.all[cell].value = grad.all[place(cell)].value;
  }
  deliver(call, "da", da);
}

}  // namespace oarlock::products
