// Laying a weight out in panels.
#pragma once

#include "backends/cpu/linear/micro_kernels.h"
#include "core/rows.h"
#include "core/weight/storage.h"

namespace oarlock::cpu {

/// Copies a patch of floats into panels that are `panel_stride` bytes apart, and pads the last.
template <class T>
void copy_to_panels(const Patch<T>& from, std::byte* to, int64_t panel_stride,
                    const MicroKernels& kernels);

/// w's rows must be even.
template <class T>
WeightStorage pack(const Rows<const T>& w, Compute compute, const MicroKernels& kernels);

}  // namespace oarlock::cpu
