// matmul and sampled_matmul. Each one's gradients are made of the two.
#include "backends/cpu/elementwise/steps.h"
#include "backends/cpu/gather/operators.h"
#include "backends/cpu/gather/passes.h"
#include "base/message.h"
#include "core/layout.h"
#include "core/sparse/formats.h"

namespace oarlock::cpu::gather {
namespace {

/// Scattering beats sorting where the result's rows are short, or each gets this many entries.
constexpr int64_t kEntriesWorthScattering = 64;
constexpr int64_t kShortRowBytes = 64;

Elements flipped(const Elements& matrix) {
  return sparse::transposed(matrix).values();
}

/// A dense array as a matrix of this shape, which it differs from only by sizes of 1.
Elements as_shape(const Elements& array, int64_t rows, int64_t columns) {
  if (array.rank() == 2) return array;
  const int64_t step = array.rank() == 1 ? array.strides()[0] : 0;
  return array.with_layout({rows, columns}, {step, step});
}

/// A sparse operand as a CSR or CSC matrix, with its entries in the same order.
AnyArray compressed(const AnyArray& array, bool is_column) {
  const AnyArray matrix =
      sparse::with_rank(array.storage() == Storage::kRowSparse ? sparse::as_csr(array) : array, 2);
  return is_column && array.shape().size() == 1 ? sparse::transposed(matrix) : matrix;
}

Elements conjugated(const Elements& array) {
  if (!is_complex(array.dtype())) return array;
  const Tensor copy = converted(array, array.dtype());
  visit_inexact(array.dtype(), [&]<class T>(T) {
    if constexpr (is_complex(dtype_of<T>())) {
      for (T& number : copy.values<T>()) {
        number = std::conj(number);
      }
    }
  });
  return copy;
}

AnyArray adjoint(const AnyArray& matrix) {
  return sparse::transposed(sparse::with_values(matrix, conjugated(matrix.values())));
}

/// On matrices. A sparse one is CSR or CSC, and has checked offsets.
class Products : public Passes {
 public:
  using Passes::Passes;

  /// One is sparse. The result may have any layout.
  [[nodiscard]] Elements multiply(const AnyArray& a, const AnyArray& b) const {
    if (!a.is_sparse()) return flipped(multiply(sparse::transposed(b), sparse::transposed(a)));
    const Compressed lines(a);
    const int64_t width = b.shape()[1];
    const Elements x = width == 1 ? packed(b.values()) : plain(b.values());
    if (a.storage() == Storage::kCsr) {
      const Tensor out(dtype, {lines.rows, width});
      add_up(lines, {Strip(a.values())}, rows_of(x), rows_of(out));
      return out;
    }
    if (width * dtype.bytes() <= kShortRowBytes ||
        lines.entries / kEntriesWorthScattering >= lines.columns) {
      return scatter(lines, {Strip(a.values())}, rows_of(x));
    }
    if (!all.read_indices(lines.indices.strip(), lines.entries, lines.columns, nullptr)) {
      throw OutOfRange{};
    }
    return multiply(sparse::as_csr(a), x);
  }

  /// a @ b at the entries of `frame`.
  [[nodiscard]] Tensor sample(const AnyArray& frame, const Elements& a, const Elements& b) const {
    const Compressed lines(frame);
    const Elements left = plain(a);
    const Elements right = plain(flipped(b));
    const bool by_rows = frame.storage() == Storage::kCsr;
    Tensor values(dtype, {lines.entries});
    dots(lines, rows_of(by_rows ? left : right), rows_of(by_rows ? right : left), 1,
         values.bytes());
    return values;
  }
};

enum class Order { kAny, kSorted };

/// With checked offsets. The passes check a compressed array's indices as they read them.
AnyArray operand(const Call& call, const char* name, Order order) {
  const sparse::Subject subject{call.op.name, name};
  AnyArray array = sparse::with_checked_offsets(subject, call.array(name));
  const bool is_as_it_is = order == Order::kAny && array.storage() != Storage::kRowSparse;
  return is_as_it_is ? array : sparse::in_order(subject, array, call.dtype);
}

/// Its pattern, in order, with one zero for all its values.
AnyArray frame_of(const Call& call) {
  const sparse::Subject subject{call.op.name, "s"};
  const AnyArray s = sparse::with_checked_offsets(subject, call.array("s"));
  const Elements blank = broadcast_to(Elements(zeros(call.dtype, {})), s.values().shape());
  return sparse::in_order(subject, sparse::with_values(s, blank), call.dtype);
}

/// Names an index that `work` finds to be out of range.
template <class Work>
void naming_bad_indices(const Call& call, const Work& work) {
  try {
    work();
  } catch (const OutOfRange&) {
    for (const Operand& input : call.op.inputs) {
      sparse::checked({call.op.name, input.name}, call.array(input.name));
    }
    fail(call.op.name, "an index changed during the call, but the operands must stay as they are");
  }
}

/// `values` are a dense result's, as a matrix, or those that `model` is to store.
void set_result(Call& call, const Kernels& kernels, const char* name, const Elements& values,
                const AnyArray* model = nullptr) {
  Result& result = call.result(name);
  const bool is_sparse = result.type.storage != Storage::kDense;
  const Dims& shape = is_sparse ? model->values().shape() : result.type.shape;
  Elements own = Passes(kernels, result.type.dtype).packed(values);
  // It may be the start of a larger block of sums.
  if (own.owner()->size() != own.size()) own = converted(own, own.dtype());
  own = own.with_layout(shape, row_major_strides(shape));
  result.array = is_sparse ? elementwise::with_pattern_of(*model, own) : AnyArray(own);
}

/// matmul's operands, and the same as matrices.
struct Factors {
  Factors(const Call& call, Order of_a, Order of_b)
      : given_a(operand(call, "a", of_a)),
        given_b(operand(call, "b", of_b)),
        rows(given_a.shape().size() == 2 ? given_a.shape()[0] : 1),
        inner(given_b.shape()[0]),
        columns(given_b.shape().size() == 2 ? given_b.shape()[1] : 1),
        a(given_a.is_sparse() ? compressed(given_a, false)
                              : as_shape(given_a.values(), rows, inner)),
        b(given_b.is_sparse() ? compressed(given_b, true)
                              : as_shape(given_b.values(), inner, columns)) {}

  AnyArray given_a;
  AnyArray given_b;
  int64_t rows;
  int64_t inner;
  int64_t columns;
  AnyArray a;
  AnyArray b;
};

}  // namespace

void run_matmul(Call& call, const Kernels& kernels) {
  naming_bad_indices(call, [&] {
    const Factors both(call, Order::kAny, Order::kAny);
    const Products products(kernels, call.result("out").type.dtype);
    set_result(call, kernels, "out", products.multiply(both.a, both.b));
  });
}

void run_matmul_backward(Call& call, const Kernels& kernels) {
  naming_bad_indices(call, [&] {
    const auto order_for = [&](const char* name) {
      return call.has(name) ? Order::kSorted : Order::kAny;
    };
    const Factors both(call, order_for("da"), order_for("db"));
    const AnyArray whole = operand(call, "grad", Order::kSorted);
    const Elements grad = as_shape(whole.is_sparse() ? sparse::dense_from(whole) : whole.values(),
                                   both.rows, both.columns);
    const Products products(kernels, call.dtype);
    const auto gradient = [&](const AnyArray& own, const AnyArray& left, const AnyArray& right) {
      return own.is_sparse() ? Elements(products.sample(own, left.values(), right.values()))
                             : products.multiply(left, right);
    };
    if (call.has("da")) {
      set_result(call, kernels, "da", gradient(both.a, grad, adjoint(both.b)), &both.given_a);
    }
    if (call.has("db")) {
      set_result(call, kernels, "db", gradient(both.b, adjoint(both.a), grad), &both.given_b);
    }
  });
}

void run_sampled(Call& call, const Kernels& kernels) {
  naming_bad_indices(call, [&] {
    const AnyArray frame = frame_of(call);
    const Products products(kernels, call.result("out").type.dtype);
    const Tensor values = products.sample(compressed(frame, false), call.array("a").values(),
                                          call.array("b").values());
    set_result(call, kernels, "out", values, &frame);
  });
}

void run_sampled_backward(Call& call, const Kernels& kernels,
                          const elementwise::ElementwiseKernels& of_elements) {
  naming_bad_indices(call, [&] {
    const elementwise::Steps steps{&of_elements, call.op.name, call.dtype};
    const AnyArray terms = compressed(
        steps.at_entries(steps.prepared("grad", call.array("grad")), frame_of(call)), false);
    const Products products(kernels, call.dtype);
    if (call.has("da")) {
      set_result(call, kernels, "da", products.multiply(terms, adjoint(call.array("b"))));
    }
    if (call.has("db")) {
      set_result(call, kernels, "db", products.multiply(adjoint(call.array("a")), terms));
    }
  });
}

}  // namespace oarlock::cpu::gather
