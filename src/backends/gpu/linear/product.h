// The one matrix product that serves every mode, and the gradients too.
#pragma once

#include <cstdint>

#include "backends/gpu/linear/matrix.h"
#include "backends/gpu/queue.h"
#include "oarlock/linear.h"

namespace oarlock::gpu::linear {

/// For each row of x, or each column of w, in an integer mode.
struct Scaling {
  const double* scales = nullptr;
  /// In int16 alone: what the line adds to each of its sums, to make up for its digits' offset.
  const int64_t* corrections = nullptr;
};

/// What becomes of a product's sums: y = activation(alpha * sums + bias).
struct Result {
  Matrix y;
  double alpha = 1;
  /// One row, which is empty if there is no bias.
  Matrix bias{};
  Activation activation = Activation::kNone;

  /// In an integer mode, each row of y is this many rows of the sums, and each column likewise.
  int digits = 1;
  Scaling rows{};
  Scaling columns{};
};

/// `left` must have packs. `right` has the same format and any strides, and is read where it lies.
/// Either may be padded with zeros.
void multiply(const Call& call, const Matrix& left, const Matrix& right, const Result& result);

}  // namespace oarlock::gpu::linear
