// The integer modes' operands. An integer is one, two or four signed bytes, its digits in base 256,
// and each digit of a line is a line of its own. So one product of bytes serves every mode,
// exactly.
#pragma once

#include "backends/gpu/linear/operands.h"
#include "backends/gpu/linear/product.h"

namespace oarlock::gpu::linear {

/// The rows of x, or the columns of w.
struct Digits {
  /// Row `line * count + digit` holds that digit of that line, from the lowest.
  Matrix bytes;
  int count;
  Scaling scaling;
};

/// Rounds each row of `lines`, by steps 1 to 3 of docs/linear.md.
Digits round_to_digits(const Call& call, const Matrix& lines, Compute compute);

/// For rows that are rounded already, and whose scales the caller has.
Digits split_into_digits(const Memory& memory, const Matrix& integers);

}  // namespace oarlock::gpu::linear
