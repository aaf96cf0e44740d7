// One row of an operator's table of cases, and the tensors that such rows are made of.
#pragma once

#include <cstdint>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "ops/kit/request.h"

namespace oarlock {

enum class Layout {
  kRowMajor,
  kPadded,       ///< a gap after every row
  kInterleaved,  ///< the two dimensions before the last are swapped, as in [B, L, H, D]
  kTransposed,   ///< the last two are swapped
  kReversed,     ///< every stride is negative
  kRepeated,     ///< the first stride is zero
};

struct Case {
  /// A tensor in `memory`, with `value(flat)` at each place of a row-major walk over its reals.
  MutableTensorView fill(DType dtype, const Dims& shape, Layout layout,
                         const std::function<double(int64_t)>& value);

  std::string name;
  Request request;
  /// The memory behind the arguments, gaps included.
  std::vector<Tensor> memory{};
  /// By how much the case magnifies rounding errors, if it does so on purpose.
  double condition = 1;
  /// Whether every back end must give the very same numbers.
  bool exact = false;
};

using VisitCase = std::function<void(const Case&)>;

/// Every byte that is not an element holds this, which makes a NaN in any float.
inline constexpr std::byte kGuardByte{0xff};

/// A view into `memory`, which has guard bytes before, after and in any gaps.
struct GuardedTensor {
  GuardedTensor(DType dtype, const Dims& shape, Layout layout);

  Tensor memory;
  MutableTensorView view;
};

/// Complex numbers get a last dimension for their two parts. Other views stay as they are.
MutableTensorView as_reals(const MutableTensorView& view);

/// Element number `flat` of a row-major walk over floats, int32 or int64.
double value_at(const TensorView& view, int64_t flat);
void set_value(const MutableTensorView& view, int64_t flat, double value);

/// The same numbers with every standard library, which its distributions do not give.
class Random {
 public:
  explicit Random(uint32_t seed) : engine_(seed) {}

  /// From 0 up to 1.
  double fraction() { return static_cast<double>(engine_()) * 0x1p-32; }
  /// Mean 0 and variance 1.
  double value() { return 2 * (fraction() + fraction() + fraction()) - 3; }

 private:
  std::mt19937 engine_;
};

}  // namespace oarlock
