// The kernels of the element-wise operators and the sparse products. Each serves every type.
//
// The steps are headers of one source, since a GPU's compiler spends seconds on starting each.
#include "backends/gpu/elementwise/backward.h"
#include "backends/gpu/elementwise/forward.h"
#include "backends/gpu/elementwise/products.h"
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

template <void (*kRun)(const Call&)>
void run(const extension::Call& call) {
  kRun(call);
}

void add_products(extension::Library& library) {
  using namespace elementwise;
  constexpr auto kStrided = extension::kStrided;
  for (const DType dtype : {kFloat32, kFloat64, kComplex64, kComplex128, kInt32, kInt64}) {
    library.find("matmul").kernel(kDeviceType, dtype, run<run_matmul>, kStrided);
    library.find("sampled_matmul").kernel(kDeviceType, dtype, run<run_sampled>, kStrided);
    if (dtype != kInt32) library.find("sum").kernel(kDeviceType, dtype, run<run_sum>, kStrided);
    if (dtype.is_integer()) continue;
    library.find("matmul_backward")
        .kernel(kDeviceType, dtype, run<run_matmul_backward>, kStrided, {"da=None", "db=None"});
    library.find("sampled_matmul_backward")
        .kernel(kDeviceType, dtype, run<run_sampled_backward>, kStrided, {"da=None", "db=None"});
    library.find("sum_backward").kernel(kDeviceType, dtype, run<run_sum_backward>, kStrided);
  }
}

}  // namespace

void add_elementwise_kernels(extension::Library& library) {
  add_operator<Operation::kAdd>(library, "add", "add_backward");
  add_operator<Operation::kSubtract>(library, "subtract", "subtract_backward");
  add_operator<Operation::kMultiply>(library, "multiply", "multiply_backward");
  add_operator<Operation::kDivide>(library, "divide", "divide_backward");
  add_products(library);
}

}  // namespace oarlock::gpu
