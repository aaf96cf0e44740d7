// Laying a weight out in panels.
#pragma once

#include "backends/cpu/linear/micro_kernels.h"
#include "core/rows.h"
#include "core/weight/storage.h"

namespace oarlock::cpu {

/// Copies a patch of floats into panels that are `panel_stride` bytes apart, and pads the last. The
/// panels hold `dtype`: the patch's own type, or that of its sums.
void copy_to_panels(const Patch& from, DType dtype, std::byte* to, int64_t panel_stride,
                    const MicroKernels& kernels);

/// w's rows must be even.
WeightStorage pack(const Rows& w, Compute compute, const MicroKernels& kernels);

}  // namespace oarlock::cpu
