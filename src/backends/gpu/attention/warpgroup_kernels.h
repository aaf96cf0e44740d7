// The kernels of warpgroup_path.h, as the host sees them. Each type's are compiled apart.
#pragma once

#include "backends/gpu/attention/job.h"

namespace oarlock::gpu::attention {

inline constexpr int kWarpgroupPanelRows = 128;
inline constexpr int kWarpgroupPanelThreads = 384;
/// The widest heads whose values are the start of their keys.
inline constexpr int kLatentKeyWidth = 576;
inline constexpr int kLatentValueWidth = 512;

/// It has no function where the heads are too wide.
template <class T, Pass kPass>
PanelKernel<T> warpgroup_kernel_for(const Job<T>& job, bool adjusts);

}  // namespace oarlock::gpu::attention
