// Add, subtract, multiply and divide, and their gradients.
#include "oarlock/elementwise.h"

#include <algorithm>
#include <cmath>

#include "base/message.h"
#include "core/layout.h"
#include "core/numbers.h"
#include "ops/elementwise/array_maker.h"
#include "ops/elementwise/cells.h"
#include "ops/elementwise/promotion.h"
#include "ops/kit/builtins.h"
#include "ops/kit/case.h"

namespace oarlock {
namespace elementwise {
namespace {

TensorType result_type(const Call& call) {
  const AnyArray& a = call.array("a");
  const AnyArray& b = call.array("b");
  const Operation operation = operation_of(call);
  const DType dtype = result_dtype(call.op.name, operation, a, b);
  const Dims shape = broadcast_shapes(a.shape(), b.shape()).value();
  if (traversal_of(operation, a, b) == Traversal::kIntoDense) return {dtype, shape};
  const Storage storage = sparse_storage(a, b, shape.size());
  if (storage != Storage::kRowSparse && shape.size() > 2) {
    fail(call.op.name, "a is ", a.shape(), " and b is ", b.shape(), ", so the result would be a ",
         sparse::storage_name(storage), " array of ", shape.size(),
         " dimensions, but that has at most 2");
  }
  return {dtype, shape, storage};
}

void forward_rule(Call& call) {
  const DType dtype = (call.result("out").type = result_type(call)).dtype;
  // Wrapping arithmetic gives the same bits with or without a sign.
  call.dtype = dtype.kind == DType::Kind::kUInt ? kInt64 : dtype;
}

void backward_rule(Call& call) {
  const TensorType out = result_type(call);
  const AnyArray& grad = call.array("grad");
  if (grad.shape() != out.shape) {
    fail(call.op.name, "grad is ", grad.shape(), ", but must be ", out.shape, ", as the result is");
  }
  call.dtype = backward_dtype(out.dtype, grad);
  call.result("da").type.dtype = gradient_dtype(call.dtype, call.array("a"));
  call.result("db").type.dtype = gradient_dtype(call.dtype, call.array("b"));
}

// The reference goes cell by cell, in double. Unlike the tuned kernels, it costs rows x columns.

using Complex = std::complex<double>;

template <class T>
T apply(Operation operation, T x, T y) {
  if (operation == Operation::kAdd) return x + y;
  if (operation == Operation::kSubtract) return x - y;
  return operation == Operation::kMultiply ? x * y : x / y;
}

/// The operands of a call, and which cells its result has.
struct Operands {
  Operands(Operation operation, const Call& call)
      : dtype(call.dtype),
        given_a(call.array("a")),
        given_b(call.array("b")),
        a({call.op.name, "a"}, given_a, dtype),
        b({call.op.name, "b"}, given_b, dtype),
        shape(*broadcast_shapes(a.shape, b.shape)),
        in_a(a.shape, shape),
        in_b(b.shape, shape),
        traversal(traversal_of(operation, given_a, given_b)) {}

  [[nodiscard]] bool stores(bool a_stores, bool b_stores) const {
    if (traversal == Traversal::kIntoDense) return true;
    if (traversal == Traversal::kUnion) return a_stores || b_stores;
    return (a_stores || !given_a.is_sparse()) && (b_stores || !given_b.is_sparse());
  }

  /// Real numbers stay out of complex arithmetic, which would turn their infinities into NaN.
  [[nodiscard]] Complex apply(Operation operation, Complex x, Complex y) const {
    return is_complex(dtype) ? elementwise::apply(operation, x, y)
                             : elementwise::apply(operation, x.real(), y.real());
  }

  DType dtype;
  const AnyArray& given_a;
  const AnyArray& given_b;
  Cells a;
  Cells b;
  Dims shape;
  BroadcastIndex in_a;
  BroadcastIndex in_b;
  Traversal traversal;
};

void forward(Call& call) {
  const Operation operation = operation_of(call);
  const Operands both(operation, call);
  const TensorType& type = call.result("out").type;
  Cells out(both.shape);
  for (int64_t cell = 0; cell < std::ssize(out.all); ++cell) {
    const Cell& x = both.a.all[both.in_a(cell)];
    const Cell& y = both.b.all[both.in_b(cell)];
    out.all[cell] = {both.stores(x.is_stored, y.is_stored),
                     is_inexact(type.dtype) ? 0 : apply(operation, x.whole, y.whole),
                     both.apply(operation, x.value, y.value)};
  }
  for (size_t row = 0; type.storage == Storage::kRowSparse && row < out.stored_rows.size(); ++row) {
    const auto stores = [row](const Cells& cells) {
      return !cells.stored_rows.empty() && cells.stored_rows[row % cells.stored_rows.size()];
    };
    out.stored_rows[row] = both.stores(stores(both.a), stores(both.b));
  }
  call.result("out").array = out.to_array(type);
}

void backward(Call& call) {
  using enum Operation;
  const Operation operation = operation_of(call);
  const Operands both(operation, call);
  const Cells grad({call.op.name, "grad"}, call.array("grad"), both.dtype);
  Cells da = both.a;
  Cells db = both.b;
  for (Cells* gradient : {&da, &db}) {
    std::for_each(gradient->all.begin(), gradient->all.end(), [](Cell& cell) { cell.value = 0; });
  }
  for (int64_t cell = 0; cell < std::ssize(grad.all); ++cell) {
    const Cell& x = both.a.all[both.in_a(cell)];
    const Cell& y = both.b.all[both.in_b(cell)];
    if (!both.stores(x.is_stored, y.is_stored)) continue;
    const Complex g = grad.all[cell].value;
    Complex for_a = g;
    Complex for_b = operation == kSubtract ? -g : g;
    if (operation == kMultiply) {
      for_a = both.apply(kMultiply, g, std::conj(y.value));
      for_b = both.apply(kMultiply, g, std::conj(x.value));
    } else if (operation == kDivide) {
      for_a = both.apply(kDivide, g, std::conj(y.value));
      for_b = -both.apply(kDivide, both.apply(kMultiply, for_a, std::conj(x.value)),
                          std::conj(y.value));
    }
    da.all[both.in_a(cell)].value += for_a;
    db.all[both.in_b(cell)].value += for_b;
  }
  call.result("da").array = da.to_array(call.result("da").type);
  call.result("db").array = db.to_array(call.result("db").type);
}

// The cases are small enough to run under an emulator.

using PairSetup = std::array<ArraySetup, 2>;

std::vector<PairSetup> elementwise_table() {
  using enum Storage;
  std::vector<PairSetup> table;
  const std::vector<std::array<Dims, 2>> shapes{{{{3, 19}, {3, 19}}}, {{{5, 7}, {1, 7}}},
                                                {{{5, 1}, {5, 7}}},   {{{4, 1}, {1, 6}}},
                                                {{{1, 1}, {2, 3}}},   {{{0, 4}, {1, 4}}}};
  for (const Storage first : {kDense, kCsr, kCsc, kRowSparse}) {
    for (const Storage second : {kDense, kCsr, kCsc, kRowSparse}) {
      for (const auto& [a, b] : shapes) {
        const size_t turn = table.size();
        table.push_back({{{first, a, 0.6, turn % 5 == 1 ? Layout::kReversed : Layout::kRowMajor,
                           turn % 4 == 1 ? kInt64 : kInt32, turn % 7 == 0},
                          {second, b, 0.6, turn % 5 == 2 ? Layout::kTransposed : Layout::kPadded,
                           turn % 5 == 3 ? kInt64 : kInt32, turn % 11 == 0}}});
      }
    }
    if (first == kCsc) continue;
    table.push_back({{{first, {9}}, {kCsr, {4, 9}}}});
    table.push_back({{{kRowSparse, {70}}, {first, {70}}}});
  }
  table.push_back({{{kRowSparse, {4, 3, 5}}, {kDense, {3, 1}}}});
  table.push_back({{{kDense, {}}, {kDense, {2, 2, 2}}}});
  // Several blocks: of short rows, of one long row, and of entries that nearly all have a twin.
  table.push_back({{{kCsr, {420, 7}, 0.8}, {kCsr, {420, 7}, 0.6}}});
  table.push_back({{{kCsr, {1, 2400}, 0.95}, {kCsr, {1, 2400}, 0.9, Layout::kRowMajor, kInt64}}});
  table.push_back({{{kCsr, {9, 130}, 0.05}, {kCsr, {9, 130}, 0.4}}});
  table.push_back({{{kCsr, {30, 80}, 0.9}, {kDense, {30, 1}}}});
  return table;
}

void cases(std::string_view op, DType dtype, const VisitCase& visit) {
  uint32_t seed = 0;
  for (const auto& [a, b] : elementwise_table()) {
    Case made{concat(sparse::storage_name(a.storage), " ", a.shape, " with ",
                     sparse::storage_name(b.storage), " ", b.shape),
              Request(op)};
    made.exact = dtype.is_integer();
    ArrayMaker maker(made, dtype, ++seed);
    made.request.input("a", maker.make(a));
    made.request.input("b", maker.make(b));
    if (op.ends_with("_backward")) {
      const Dims shape = broadcast_shapes(a.shape, b.shape).value_or(Dims{});
      const auto storage = static_cast<Storage>(shape.size() == 2 ? (seed + seed / 6) % 4 : 0);
      made.request.input("grad", maker.make({storage, shape, 0.8}));
    }
    visit(made);
  }
}

Request request(const char* op, const AnyArray& a, const AnyArray& b) {
  return std::move(Request(op).input("a", a).input("b", b));
}

ElementwiseGradients gradients(const char* op, const AnyArray& grad, const AnyArray& a,
                               const AnyArray& b) {
  const std::vector<AnyArray> both = request(op, a, b).input("grad", grad).evaluate();
  return {both[0], both[1]};
}

}  // namespace
}  // namespace elementwise

void define_elementwise(Builtins& ops) {
  using namespace elementwise;
  constexpr auto kAny = trait::kAnyStorage | trait::kAnyType;
  const auto define = [&](const char* name) {
    return ops.define(name)
        .input("a", "...", kAny | trait::kBroadcasts)
        .input("b", "...", kAny | trait::kBroadcasts);
  };
  for (const auto& [name, backward_name] : kNames) {
    std::vector dtypes{kFloat32, kFloat64, kComplex64, kComplex128};
    define(name).output("out", "...", trait::kInPlace).backward(backward_name);
    define(backward_name).input("grad", "...", kAny).output_like("da", "a").output_like("db", "b");
    ops.implement(backward_name, {dtypes, backward_rule, backward, cases});
    if (std::string_view(name) != "divide") dtypes.insert(dtypes.end(), {kInt32, kInt64});
    ops.implement(name, {dtypes, forward_rule, forward, cases});
  }
}

AnyArray add(const AnyArray& a, const AnyArray& b) {
  return elementwise::request("add", a, b).evaluate()[0];
}

AnyArray subtract(const AnyArray& a, const AnyArray& b) {
  return elementwise::request("subtract", a, b).evaluate()[0];
}

AnyArray multiply(const AnyArray& a, const AnyArray& b) {
  return elementwise::request("multiply", a, b).evaluate()[0];
}

AnyArray divide(const AnyArray& a, const AnyArray& b) {
  return elementwise::request("divide", a, b).evaluate()[0];
}

void add_into(const AnyArray& out, const AnyArray& a, const AnyArray& b) {
  elementwise::request("add", a, b).evaluate({out});
}

void subtract_into(const AnyArray& out, const AnyArray& a, const AnyArray& b) {
  elementwise::request("subtract", a, b).evaluate({out});
}

void multiply_into(const AnyArray& out, const AnyArray& a, const AnyArray& b) {
  elementwise::request("multiply", a, b).evaluate({out});
}

void divide_into(const AnyArray& out, const AnyArray& a, const AnyArray& b) {
  elementwise::request("divide", a, b).evaluate({out});
}

ElementwiseGradients add_backward(const AnyArray& grad, const AnyArray& a, const AnyArray& b) {
  return elementwise::gradients("add_backward", grad, a, b);
}

ElementwiseGradients subtract_backward(const AnyArray& grad, const AnyArray& a, const AnyArray& b) {
  return elementwise::gradients("subtract_backward", grad, a, b);
}

ElementwiseGradients multiply_backward(const AnyArray& grad, const AnyArray& a, const AnyArray& b) {
  return elementwise::gradients("multiply_backward", grad, a, b);
}

ElementwiseGradients divide_backward(const AnyArray& grad, const AnyArray& a, const AnyArray& b) {
  return elementwise::gradients("divide_backward", grad, a, b);
}

}  // namespace oarlock
