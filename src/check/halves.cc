#include "check/halves.h"

#include <algorithm>
#include <cmath>

#include "core/floats.h"
#include "ops/kit/case.h"

namespace oarlock::check {
namespace {

TensorView widened(const TensorView& view, std::vector<Tensor>& memory) {
  if (!is_half(view.dtype())) return view;
  const Tensor& copy = memory.emplace_back(kFloat32, view.shape());
  for (int64_t flat = 0; float& value : copy.values<float>()) {
    value = static_cast<float>(value_at(view, flat++));
  }
  return copy;
}

}  // namespace

Arguments widened(Arguments arguments, std::vector<Tensor>& memory) {
  for (Input& input : arguments.inputs) {
    if (auto* array = std::get_if<AnyArray>(&input)) *array = widened(array->values(), memory);
    if (auto* weight = std::get_if<PackedWeight>(&input)) {
      *weight = PackedWeight::from_values(to_string(weight->compute()), sum_type(weight->dtype()),
                                          widened(weight->values(), memory), weight->scales());
    }
  }
  return arguments;
}

double narrowed(double value, DType dtype) {
  return visit_float(dtype, [=]<class T>(T) -> double { return rounded_to<T>(value); });
}

double half_ulp(double value, DType dtype) {
  const bool is_float16 = dtype == kFloat16;
  const double normal = std::max(std::abs(value), is_float16 ? 0x1p-14 : 0x1p-126);
  return std::ldexp(is_float16 ? 0x1p-11 : 0x1p-8, std::ilogb(normal));
}

}  // namespace oarlock::check
