// A packed weight's modes, and its way to and from plain tensors.
#include "oarlock/packed_weight.h"

#include <algorithm>
#include <cmath>

#include "base/parallel.h"
#include "core/integers.h"
#include "core/weight/scales.h"
#include "core/weight/storage.h"

namespace oarlock {
namespace {

constexpr std::string_view kPackedWeight = "PackedWeight";

/// Calls `visit` with a value of the type that the weight stores.
template <class Visit>
auto visit_value_type(const WeightStorage& weight, Visit visit) {
  if (weight.compute == Compute::kInt8) return visit(int8_t{});
  if (weight.compute == Compute::kInt16) return visit(int16_t{});
  if (is_32_bit(weight.compute)) return visit(int32_t{});
  return visit_float(weight.dtype, visit);
}

/// Calls visit(k, n, value) for the stored values, on many threads. A column gets its own in order.
template <class Value, class Visit>
void for_each_value(const WeightStorage& weight, Visit visit) {
  constexpr int64_t kPerLine = kLineBytes / sizeof(SumOf<Value>);
  constexpr int64_t kPerWord = std::is_integral_v<Value> ? 4 / sizeof(Value) : 1;
  const auto cycles = 2 * static_cast<double>(element_count(weight.shape));
  parallel_for(weight.panels, threads_for(cycles), [&](int64_t panel) {
    auto* values = reinterpret_cast<Value*>(weight.panel(panel));
    const int64_t first = panel * weight.layout.columns;
    const int64_t columns = std::min(weight.layout.columns, weight.shape[1] - first);
    for (int64_t k = 0, depth = weight.shape[0]; k < depth; ++k) {
      Value* row = values + k / kPerWord * kPerLine + k % kPerWord;
      for (int64_t column = 0; column < columns; ++column) {
        visit(k, first + column, row[column * kPerWord]);
      }
    }
  });
}

/// The values as a row-major matrix. Integers that become floats are multiplied by their scales.
template <class Out, class Value>
Tensor unpacked(const WeightStorage& weight) {
  Tensor matrix(dtype_of<Out>(), weight.shape);
  for_each_value<Value>(weight, [to = matrix.data<Out>(), scales = weight.scales.data(),
                                 columns = weight.shape[1]](int64_t k, int64_t n, Value value) {
    Out& own = to[k * columns + n];
    if constexpr (!std::is_integral_v<Value> || std::is_integral_v<Out>) {
      own = value;
    } else {
      own = static_cast<Out>(std::is_same_v<Out, double> ? dequantized(value, scales[n])
                                                         : value * scales[n]);
    }
  });
  return matrix;
}

/// The kernels' sums are exact only for values that packing could have given.
template <class Value>
void check_values(const WeightStorage& weight) {
  const int64_t largest = largest_value(weight.compute);
  std::vector<int64_t> squares(weight.shape[1]);
  for_each_value<Value>(weight, [&](int64_t k, int64_t n, int64_t value) {
    if (std::abs(value) > largest) {
      fail(kPackedWeight, "values[", k, ", ", n, "] is ", value, ", but in ", weight.compute,
           " none is larger than ", largest);
    }
    if constexpr (std::is_same_v<Value, int16_t>) {
      squares[n] = (k % kInt16Block == 0 ? 0 : squares[n]) + value * value;
      if (squares[n] <= kInt16BlockNorm * kInt16BlockNorm) return;
      fail(kPackedWeight, "values[", k, ", ", n, "] takes its block's norm to ",
           std::sqrt(static_cast<double>(squares[n])), ", but in int16 none is larger than ",
           kInt16BlockNorm);
    }
  });
}

void read_scales(const TensorView& scales, WeightStorage& weight) {
  for (int64_t n = 0; n < weight.shape[1]; ++n) {
    const double scale = scales.data<double>()[n * scales.strides()[0]];
    const bool scaled = weight.compute != Compute::kFloat;
    if (scaled ? scale < 0 || std::isinf(scale) : scale != 1) {
      fail(kPackedWeight, "scales[", n, "] is ", scale, ", but in ", weight.compute, " must be ",
           scaled ? "neither negative nor infinite" : "1");
    }
    if (scaled) weight.scales[n] = scale;
  }
  weight.look_at_scales();
}

void check_part_type(std::string_view name, DType dtype, DType wanted) {
  if (dtype != wanted)
    fail<TypeError>(kPackedWeight, name, " is ", dtype, ", but must be ", wanted);
}

}  // namespace

std::string to_string(Compute compute) {
  return kComputes.spell(compute);
}

int32_t int16_level(int32_t trial_squares) {
  // Either rounding moves a block's norm by at most √256 / 2, and the float products by far
  // under 1.
  constexpr double kRounding = 8;
  constexpr double kRoom = (kInt16BlockNorm - kRounding - 1) * kInt16TrialLevel;
  const double level = kRoom / (std::sqrt(static_cast<double>(trial_squares)) + kRounding);
  return static_cast<int32_t>(std::min<double>(level, largest_value(Compute::kInt16)));
}

WeightStorage::WeightStorage(Compute compute, DType dtype, const Dims& shape)
    : compute(compute),
      dtype(dtype),
      shape(shape),
      layout(value_type(compute, dtype), shape[0]),
      panels(ceil_div(shape[1], layout.columns)),
      bytes(panels * layout.lines, layout.line_bytes),
      scales(compute == Compute::kFloat ? 0 : panels * layout.columns),
      sums(compute == Compute::kInt8 ? scales.size() : 0) {}

void WeightStorage::look_at_scales() {
  has_moderate_scales = std::all_of(scales.begin(), scales.end(), is_moderate);
}

void check_weight_type(std::string_view who, std::string_view name, DType dtype) {
  if (sum_type(dtype) == kFloat32 || dtype == kFloat64) return;
  fail<TypeError>(who, name, " is ", dtype, ", but must be float32, float64, float16 or bfloat16");
}

void check_weight_shape(std::string_view who, std::string_view name, const Dims& shape) {
  if (shape.size() != 2) fail(who, name, " is ", shape, ", but must be [K, N]");
  if (std::max(shape[0], shape[1]) > kMaxFeatures) {
    fail(who, name, " is ", shape, ", above the limit of ", kMaxFeatures, " rows or columns");
  }
}

PackedWeight PackedWeight::from_values(std::string_view compute, DType dtype,
                                       const TensorView& values, const TensorView& scales) {
  const Compute mode = kComputes.parse(kPackedWeight, compute);
  check_weight_type(kPackedWeight, "dtype", dtype);
  check_weight_shape(kPackedWeight, "values", values.shape());
  check_host_rank(kPackedWeight, "values", values, 2, 2);
  check_host_rank(kPackedWeight, "scales", scales, 1, 1);
  check_part_type("values", values.dtype(), value_type(mode, dtype));
  check_part_type("scales", scales.dtype(), kFloat64);
  if (scales.size() != values.shape()[1]) {
    fail(kPackedWeight, "scales is ", scales.shape(), ", but values is ", values.shape());
  }
  return allocating_for(kPackedWeight, [&] {
    WeightStorage weight(mode, dtype, values.shape());
    read_scales(scales, weight);
    std::fill(weight.panel(0), weight.panel(weight.panels), std::byte{});
    visit_value_type(weight, [&]<class Value>(Value) {
      for_each_value<Value>(
          weight,
          [from = values.data<Value>(), down = values.strides()[0], across = values.strides()[1]](
              int64_t k, int64_t n, Value& to) { to = from[k * down + n * across]; });
      if constexpr (std::is_integral_v<Value>) check_values<Value>(weight);
    });
    if (mode == Compute::kInt8) {
      for_each_value<int8_t>(weight,
                             [&](int64_t, int64_t n, int8_t value) { weight.sums[n] += value; });
    }
    return WeightStorage::share(std::move(weight));
  });
}

Compute PackedWeight::compute() const {
  return storage_->compute;
}

DType PackedWeight::dtype() const {
  return storage_->dtype;
}

const Dims& PackedWeight::shape() const {
  return storage_->shape;
}

int64_t PackedWeight::nbytes() const {
  return storage_->panels * storage_->layout.panel_bytes() +
         (std::ssize(storage_->scales) + std::ssize(storage_->sums)) * kFloat64.bytes();
}

Tensor PackedWeight::values() const {
  return visit_value_type(*storage_,
                          [this]<class Value>(Value) { return unpacked<Value, Value>(*storage_); });
}

Tensor PackedWeight::scales() const {
  Tensor scales(kFloat64, {shape()[1]});
  const std::span<double> all = scales.values<double>();
  for (size_t n = 0; n < all.size(); ++n) {
    all[n] = compute() == Compute::kFloat ? 1 : storage_->scales[n];
  }
  return scales;
}

Tensor PackedWeight::unpack() const {
  return visit_value_type(*storage_, [this]<class Value>(Value) {
    if constexpr (std::is_integral_v<Value>) {
      return dtype() == kFloat64 ? unpacked<double, Value>(*storage_)
                                 : unpacked<float, Value>(*storage_);
    } else {
      return unpacked<SumOf<Value>, Value>(*storage_);
    }
  });
}

std::string to_string(const PackedWeight& weight) {
  return concat("PackedWeight(compute=", weight.compute(), ", shape=", weight.shape(),
                ", dtype=", weight.dtype(), ", nbytes=", weight.nbytes(), ")");
}

}  // namespace oarlock
