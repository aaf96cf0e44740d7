// Undoing broadcasting: sums in double, in an order that does not depend on the threads.
#pragma once

#include "backends/cpu/elementwise/micro_kernels.h"

namespace oarlock::cpu::elementwise {

/// Sums floats over the axes along which `shape` broadcasts to theirs. They must be in order and,
/// if a vector, not row-sparse. The result has that shape, and any storage and precision. It is
/// sparse wherever dense would cost much more than the terms do.
AnyArray sum_to(const ElementwiseKernels& kernels, const AnyArray& terms, const Dims& shape);

}  // namespace oarlock::cpu::elementwise
