// How a PackedWeight lies in memory.
//
// A *panel* is some neighbouring columns, and a *line* is 64 bytes of it: one *word* for each
// column. A word is a float, a double, an int32, or the two int16 or four int8 values that follow
// each other along K. Every instruction set multiplies from this one layout, so no second copy is
// kept. A 16-bit float is a word by itself, and its lines have 32 bytes: widened, they are float's.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/arithmetic.h"
#include "base/memory.h"
#include "core/floats.h"
#include "core/plan_cache.h"
#include "core/weight/modes.h"

namespace oarlock {

inline constexpr int64_t kLineBytes = 64;

struct PanelLayout {
  PanelLayout(DType values, int64_t depth)
      : word_bytes(values.is_integer() ? 4 : values.bytes()),
        line_bytes(is_half(values) ? kLineBytes / 2 : kLineBytes),
        columns(line_bytes / word_bytes),
        lines(ceil_div(depth * values.bytes(), word_bytes)) {}

  [[nodiscard]] int64_t panel_bytes() const { return lines * line_bytes; }

  int64_t word_bytes;
  int64_t line_bytes;
  int64_t columns;
  int64_t lines;
};

struct detail::WeightStorage {
  /// The panels start with no particular value. Whoever fills them pads them with zeros.
  WeightStorage(Compute compute, DType dtype, const Dims& shape);

  static const WeightStorage& of(const PackedWeight& weight) { return *weight.storage_; }
  static PackedWeight share(WeightStorage storage) {
    return PackedWeight(std::make_shared<const WeightStorage>(std::move(storage)));
  }

  [[nodiscard]] std::byte* panel(int64_t number) const {
    return bytes.data() + number * layout.panel_bytes();
  }

  /// Whoever fills the scales calls this afterwards.
  void look_at_scales();

  Compute compute;
  DType dtype;
  Dims shape;
  PanelLayout layout;
  int64_t panels;
  Buffer<std::byte> bytes;
  /// One for each column of each panel, or none in the float mode.
  std::vector<double> scales;
  /// Likewise each column's sum, in int8 alone: x86 multiplies by x + 128, and has to undo that.
  std::vector<double> sums;
  bool has_moderate_scales = true;
  /// For copies on other devices.
  std::unique_ptr<PlanCache> plans = std::make_unique<PlanCache>();
};

using detail::WeightStorage;

/// Throws unless a weight can be packed from `dtype`.
void check_weight_type(std::string_view who, std::string_view name, DType dtype);

/// Throws unless `shape` is a weight's.
void check_weight_shape(std::string_view who, std::string_view name, const Dims& shape);

}  // namespace oarlock
