// The operator `sum`, which undoes a broadcast, and its gradient, which is one.
#include "backends/cpu/elementwise/steps.h"
#include "ops/products/shapes.h"

namespace oarlock::cpu::elementwise {

void run_sum(Call& call, const ElementwiseKernels& kernels) {
  const sparse::Subject subject{call.op.name, "a"};
  AnyArray a = sparse::with_checked_offsets(subject, call.array("a"));
  const bool is_in_order = sparse::check_indices(subject, a);
  const Dims shape = products::summed_shape(call);
  if (!is_in_order && (a.storage() == Storage::kRowSparse || a.shape() == shape)) {
    a = sparse::sorted(a, call.dtype);
  }
  const AnyArray sums = sum_to(kernels, sparse::vector_as_csr(a), shape);
  Result& out = call.result("out");
  const Elements dense = sums.is_sparse() ? sparse::dense_from(sums) : sums.values();
  out.array = Elements(converted(dense, out.type.dtype))
                  .with_layout(out.type.shape, row_major_strides(out.type.shape));
}

void run_sum_backward(Call& call, const ElementwiseKernels& kernels) {
  const Steps steps{&kernels, call.op.name, call.dtype};
  const AnyArray a = steps.prepared("a", call.array("a"));
  const AnyArray given = steps.prepared("grad", call.array("grad"));
  const Elements grad =
      converted(given.is_sparse() ? sparse::dense_from(given) : given.values(), call.dtype);
  const Dims shape = products::summed_shape(call);
  const Elements values = steps.values_at(grad.with_layout(shape, row_major_strides(shape)), a);
  Result& da = call.result("da");
  const bool is_ready = values.dtype() == da.type.dtype;
  da.array = with_pattern_of(a, is_ready ? values : converted(values, da.type.dtype));
}

}  // namespace oarlock::cpu::elementwise
