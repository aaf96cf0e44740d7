// A checked call of the linear layer, as matrices.
#pragma once

#include <optional>

#include "core/rows.h"
#include "ops/linear/definition.h"

namespace oarlock::layer {

/// y = activation(alpha * x @ w + bias). Each matrix has its own type, and all have the same type
/// of sums.
struct Problem {
  Rows x;
  /// One of these two is set.
  std::optional<Rows> w{};
  const PackedWeight* packed = nullptr;
  /// One row.
  std::optional<Rows> bias{};
  Settings settings{};

  static Problem of(const Arguments& arguments) {
    Problem problem{.x = Rows(std::get<TensorView>(arguments.inputs[kX])),
                    .packed = std::get_if<PackedWeight>(&arguments.inputs[kW]),
                    .settings = read_settings(kForward, arguments)};
    if (const auto* w = std::get_if<TensorView>(&arguments.inputs[kW])) problem.w.emplace(*w);
    if (const auto* b = std::get_if<TensorView>(&arguments.inputs[kBias])) problem.bias.emplace(*b);
    return problem;
  }

  [[nodiscard]] int64_t columns() const { return w ? w->width : packed->shape()[1]; }
};

/// The weight in floats, which gradients flow through: w itself, or what a packed one stands for.
class FloatWeight {
 public:
  explicit FloatWeight(const Input& w) {
    if (const auto* packed = std::get_if<PackedWeight>(&w)) {
      const bool is_float = packed->compute() == Compute::kFloat;
      view_ = unpacked_.emplace(is_float ? packed->values() : packed->unpack());
    } else {
      view_ = std::get<TensorView>(w);
    }
  }

  [[nodiscard]] const TensorView& view() const { return *view_; }

 private:
  std::optional<Tensor> unpacked_;
  std::optional<TensorView> view_;
};

}  // namespace oarlock::layer
