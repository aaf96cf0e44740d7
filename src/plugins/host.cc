#include "plugins/host.h"

#include <algorithm>

#include "base/message.h"
#include "base/parallel.h"
#include "core/drivers.h"
#include "core/floats.h"
#include "oarlock/inverse.h"
#include "oarlock/runtime.h"
#include "plugins/calls.h"
#include "plugins/definitions.h"
#include "plugins/errors.h"
#include "plugins/values.h"

namespace oarlock::plugins {
namespace {

void run_tasks(int64_t count, int64_t grain, OarlockTask task, void* context) {
  if (count < 0 || grain < 1) {
    throw OarlockError{OARLOCK_VALUE_ERROR,
                       concat("parallel_for got a count of ", count, " and a grain of ", grain,
                              ", but they must be at least 0 and 1")};
  }
  if (count == 0) return;
  if (count <= grain) return pass_on(task(context, 0, count));
  const Device device = CurrentDevice::get();
  parallel_for((count - 1) / grain + 1, num_threads(), [=](int64_t piece) {
    const CurrentDevice current(device);
    const int64_t first = piece * grain;
    pass_on(task(context, first, first + std::min(grain, count - first)));
  });
}

OarlockError* invert_for_kernel(OarlockDType dtype, int64_t n, const void* a, void* y,
                                int32_t* info, double* rcond) {
  return caught([&] {
    const TensorView matrix(a, 0, Device{}, from_abi("invert", dtype), {n, n}, {n, 1});
    const auto [inverse, step, condition] = inverse_ex(matrix);
    std::copy_n(inverse.bytes(), n * n * inverse.dtype().bytes(), static_cast<std::byte*>(y));
    *info = *step.data<int32_t>();
    *rcond = read_float(condition.bytes(), condition.dtype());
  });
}

/// A method of the definitions, as a function that keeps the first mistake for later.
template <auto kMethod, class... Arguments>
void defining(OarlockLibrary* library, Arguments... arguments) {
  try {
    (library->definitions.*kMethod)(arguments...);
  } catch (...) {
    if (!library->mistake) library->mistake = std::current_exception();
  }
}

template <auto kMethod, class... Arguments>
OarlockError* during(const OarlockCall* call, Arguments... arguments) {
  auto* own = const_cast<AbiCall*>(static_cast<const AbiCall*>(call));
  return caught([&] { (own->*kMethod)(arguments...); });
}

}  // namespace

const OarlockHost& host() {
  static constexpr OarlockHost kHost{
      .size = sizeof(OarlockHost),
      .error =
          [](int32_t kind, const char* message) {
            return new OarlockError{kind, text_or_empty(message)};
          },
      .add_operator = defining<&Definitions::add_operator>,
      .add_input = defining<&Definitions::add_input>,
      .add_output = defining<&Definitions::add_output>,
      .add_attribute = defining<&Definitions::add_attribute>,
      .set_rule = defining<&Definitions::set_rule>,
      .set_backward = defining<&Definitions::set_backward>,
      .add_kernel = defining<&Definitions::add_kernel>,
      .add_driver = defining<&Definitions::add_driver>,
      .parallel_for =
          [](int64_t count, int64_t grain, OarlockTask task, void* context) {
            return caught([&] { run_tasks(count, grain, task, context); });
          },
      .scratch = during<&AbiCall::scratch>,
      .make_output = during<&AbiCall::make_output>,
      .make_sparse_output = during<&AbiCall::make_sparse_output>,
      .plan = during<&AbiCall::plan>,
      .invert = invert_for_kernel,
      .use = during<&AbiCall::use>,
      .set_traits = defining<&Definitions::set_traits>,
      .describe_size = defining<&Definitions::describe_size>,
      .add_choice = defining<&Definitions::add_choice>,
      .add_opt_in = defining<&Definitions::add_opt_in>,
      .accept = defining<&Definitions::accept>,
      .set_forward_mode = defining<&Definitions::set_forward_mode>,
      .add_formula = defining<&Definitions::add_formula>};
  return kHost;
}

}  // namespace oarlock::plugins
