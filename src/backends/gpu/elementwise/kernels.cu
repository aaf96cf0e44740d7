// The element-wise operators' kernels. Each serves every type.
//
// The steps are headers of one source, since a GPU's compiler spends seconds on starting each.
#include "backends/gpu/elementwise/backward.h"
#include "backends/gpu/elementwise/forward.h"
#include "oarlock/extension.h"

namespace oarlock::gpu {
namespace {

using elementwise::Operation;

template <Operation kOperation>
void forward(const extension::Call& call) {
  run_forward(call, kOperation);
}

template <Operation kOperation>
void backward(const extension::Call& call) {
  run_backward(call, kOperation);
}

template <Operation kOperation>
void add_operator(extension::Library& library, const char* name, const char* backward_name) {
  for (const DType dtype : {kFloat32, kFloat64, kComplex64, kComplex128, kInt32, kInt64}) {
    if (dtype.is_integer() && kOperation == Operation::kDivide) continue;
    library.find(name).kernel(kDeviceType, dtype, forward<kOperation>, extension::kStrided);
    if (dtype.is_integer()) continue;
    library.find(backward_name)
        .kernel(kDeviceType, dtype, backward<kOperation>, extension::kStrided,
                {"da=None", "db=None"});
  }
}

}  // namespace

void add_elementwise_kernels(extension::Library& library) {
  add_operator<Operation::kAdd>(library, "add", "add_backward");
  add_operator<Operation::kSubtract>(library, "subtract", "subtract_backward");
  add_operator<Operation::kMultiply>(library, "multiply", "multiply_backward");
  add_operator<Operation::kDivide>(library, "divide", "divide_backward");
}

}  // namespace oarlock::gpu
