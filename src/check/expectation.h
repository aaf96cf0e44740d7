// What the reference gives for a case, and how far from it a kernel's output lies.
#pragma once

#include <cstdint>
#include <vector>

#include "oarlock/registry.h"
#include "ops/kit/case.h"

namespace oarlock::check {

/// An error, in the units of CheckResult::worst_error, and the element that has it.
struct Deviation {
  double error = 0;
  int64_t flat = 0;
};

/// Each row of an output is judged by its own size. A row that cancels to nearly zero still carries
/// the rounding errors of its terms, so its size is theirs: how far the row moves when each input
/// moves by a small part of itself, over that part.
class Expectation {
 public:
  /// The first three must outlive it.
  Expectation(const Registry& reference, const Operator& op, const Case& given, DType dtype);

  [[nodiscard]] const std::vector<AnyArray>& outputs() const { return outputs_; }
  /// An output's values, with complex numbers as pairs of reals.
  [[nodiscard]] TensorView reals(size_t output) const;

  /// The worst error in `got`, which is like reals(output). A NaN or an infinity matches only its
  /// like. For a 16-bit float, it is the error beyond that of one last rounding.
  Deviation worst_in(size_t output, const TensorView& got);

 private:
  /// The size of each row of an output.
  struct Sizes {
    int64_t row_length;
    std::vector<double> rows;
    /// No allowance for cancellation takes a row past this.
    double limit;
  };

  [[nodiscard]] Sizes measure(size_t output) const;
  [[nodiscard]] Deviation compare(size_t output, const TensorView& got) const;
  void allow_for_cancellation();

  const Registry& reference_;
  const Operator& op_;
  const Case& given_;
  std::vector<Tensor> memory_;
  /// The case's, with no 16-bit floats.
  Arguments arguments_;
  std::vector<AnyArray> outputs_;
  std::vector<Sizes> sizes_;
  bool allows_for_cancellation_ = false;
};

}  // namespace oarlock::check
