// Checking the operands' indices, once and as late as it is safe to.
#include "backends/cpu/elementwise/traversals.h"
#include "core/layout.h"
#include "core/sparse/formats.h"

namespace oarlock::cpu::elementwise {
namespace {

/// Whether the traversal is the first to read the operand's indices, and reads them all.
bool is_checked_on_the_way(const AnyArray& operand, const TensorType& result) {
  return !operand.is_sparse() ||
         (operand.storage() == result.storage && operand.storage() != Storage::kRowSparse &&
          operand.shape() == result.shape);
}

bool has_indices_of(const AnyArray& operand, const AnyArray& out) {
  return operand.storage() == out.storage() && operand.shape() == out.shape() &&
         same_elements(operand.offsets(), out.offsets()) &&
         same_elements(operand.indices(), out.indices());
}

AnyArray check_and_compute(Job& job, const TensorType& type, const AnyArray& given_a,
                           const AnyArray& given_b) {
  const AnyArray a = sparse::with_checked_offsets({job.who, "a"}, given_a);
  const AnyArray b = sparse::with_checked_offsets({job.who, "b"}, given_b);
  // The caller's array must not be left half written, so then all checks come first.
  job.is_checked = job.out || !is_checked_on_the_way(a, type) || !is_checked_on_the_way(b, type);
  if (!job.is_checked) {
    try {
      return compute(job, a, b);
    } catch (const Disorder&) {
      job.is_checked = true;
    }
  }
  const auto in_order = [&](const char* name, const AnyArray& operand) {
    if (job.out && has_indices_of(operand, *job.out)) return operand;
    return sparse::in_order({job.who, name}, operand, job.dtype);
  };
  const AnyArray first = in_order("a", a);
  return compute(job, first, in_order("b", b));
}

}  // namespace

void run_forward(Call& call, const ElementwiseKernels& kernels) {
  const AnyArray& a = call.array("a");
  const AnyArray& b = call.array("b");
  const Operation operation = operation_of(call);
  Result& out = call.result("out");
  Job job{.kernels = &kernels,
          .who = call.op.name,
          .operation = operation,
          .traversal = traversal_of(operation, a, b),
          .dtype = out.type.dtype,
          .shape = out.type.shape};
  if (out.given != nullptr) job.out = checked_out(job.who, *out.given);
  out.array = check_and_compute(job, out.type, a, b);
  if (out.given != nullptr) out.array = *out.given;
}

}  // namespace oarlock::cpu::elementwise
