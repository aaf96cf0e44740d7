// The matrices in the cases of the inverse and of the factorizations.
#pragma once

#include "ops/kit/case.h"

namespace oarlock::inversion {

enum class Flaw {
  kNone,
  kScaled,     ///< columns so far apart in size that rcond is far below epsilon
  kHuge,       ///< entries so large that the inverse is nearly subnormal
  kDependent,  ///< a column that is the sum of two others, which rounding hides from elimination
};

struct MatrixSetup {
  Dims batch;
  int64_t n = 0;
  Layout layout = Layout::kRowMajor;
  Flaw flaw = Flaw::kNone;

  [[nodiscard]] std::string name() const;
};

/// Noise, plus one large entry in each row and column, so that every step has to find its pivot.
/// Of each four matrices, `spoiled` gives one a column of zeros, one a NaN and one an infinity.
MutableTensorView add_matrices(Case& made, const MatrixSetup& setup, DType dtype, bool spoiled);

/// Orders on both sides of those where a factorization's kernels change, and each layout.
std::vector<MatrixSetup> factor_table(std::initializer_list<Flaw> flaws = {});

/// Noise.
TensorView add_noise(Case& made, DType dtype, const Dims& shape, Layout layout);

/// The same, but every other item of the batch, from the second, is zero.
TensorView add_gradient(Case& made, DType dtype, const Dims& batch, const Dims& each,
                        Layout layout);

}  // namespace oarlock::inversion
