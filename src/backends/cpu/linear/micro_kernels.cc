// The table of micro-kernels. A set that only adds products takes the rest from the one below.
#include "backends/cpu/adding.h"
#include "backends/cpu/linear/block_products.h"
#include "backends/cpu/linear/driver.h"
#include "backends/cpu/linear/kernels.h"
#include "backends/cpu/linear/products.h"
#include "backends/cpu/linear/transposed_products.h"
#include "core/floats.h"

#if defined(OARLOCK_TARGET_AMX)
#include "backends/cpu/linear/matrix_products.h"
#elif defined(OARLOCK_FLOAT_SET)
#include "backends/cpu/linear/pair_arithmetic.h"
#elif defined(OARLOCK_TARGET_AVX2) && !defined(OARLOCK_EXTENDS)
#include "backends/cpu/linear/saturating_products.h"
#endif

#if defined(OARLOCK_EXTENDS)
namespace oarlock::cpu::OARLOCK_EXTENDS {
const MicroKernels& micro_kernels();
}
#endif

namespace oarlock::cpu::OARLOCK_TARGET {
namespace {

#if defined(OARLOCK_EXTENDS)

MicroKernels wide_kernels() {
  return OARLOCK_EXTENDS::micro_kernels();
}

#else

template <class Storage>
void set_products(StorageKernels& kernels) {
  kernels.multiply = multiplier<FloatArithmetic<Storage>>();
  kernels.multiply_transposed = {multiply_transposed<Storage, 1>, multiply_transposed<Storage, 2>};
}

MicroKernels wide_kernels() {
  MicroKernels kernels{};
  set_operand_kernels(kernels);
  set_result_kernels(kernels);
  set_products<float>(kernels.floats);
  set_products<double>(kernels.doubles);
  set_products<Float16>(kernels.float16s);
  set_products<BFloat16>(kernels.bfloat16s);
  kernels.int32 = multiplier<Int32Arithmetic>();
  kernels.int32_ll = multiplier<Int32LlArithmetic>();
  kernels.bfloat16 = multiplier<WidenedPairArithmetic>();
  return kernels;
}

#endif

MicroKernels all_kernels() {
  MicroKernels kernels = wide_kernels();
#if defined(OARLOCK_TARGET_AMX)
  kernels.int8_matrices = matrix_multiplier<Form::kBytes>();
  // For any number of rows, so that a row's bits do not depend on its batch.
  kernels.bfloat16 = matrix_multiplier<Form::kPairs>();
#elif defined(OARLOCK_FLOAT_SET)
  kernels.bfloat16 = multiplier<PairArithmetic>();
#else
#if defined(OARLOCK_TARGET_AVX2) && !defined(OARLOCK_EXTENDS)
  kernels.int8 = mending_multiplier();
#else
  kernels.int8 = multiplier<NarrowArithmetic<Compute::kInt8>>();
#endif
  kernels.int16 = multiplier<NarrowArithmetic<Compute::kInt16>>();
  kernels.int8_blocks = multiplier<BlockArithmetic>();
#endif
  return kernels;
}

}  // namespace

const MicroKernels& micro_kernels() {
  static const MicroKernels kernels = all_kernels();
  return kernels;
}

void add_linear_kernels(Backend& backend) {
  add_kernels<float, double, Float16, BFloat16>(backend, "linear",
                                                []<class T>(Call& call) {
                                                  run_layer<SumOf<T>>(layer::Problem::of(call),
                                                                      MutableRows(call.output("y")),
                                                                      micro_kernels());
                                                },
                                                {"compute=bfloat16", "compute=int8_blocks"});
  add_kernels<float, double, Float16, BFloat16>(
      backend, "linear_backward",
      []<class T>(Call& call) { linear_backward<SumOf<T>>(call, micro_kernels()); },
      {"dx=None", "dw=None", "dbias=None", "compute=bfloat16", "compute=int8_blocks"});
}

}  // namespace oarlock::cpu::OARLOCK_TARGET
