// PyTorch for ROCm brings a copy of the HIP runtime. If that has the name that this plug-in was
// linked to, the loader gives both the one copy. Two copies know nothing of each other's streams.
#pragma once

namespace oarlock::gpu {

/// Throws DeviceError, which names both.
void refuse_second_runtime();

}  // namespace oarlock::gpu
