#include "backends/gpu/attention/warpgroup_path.h"

namespace oarlock::gpu::attention {

template PanelKernel<BFloat16> warpgroup_kernel_for<BFloat16, Pass::kForward>(const Job<BFloat16>&,
                                                                              bool);
template PanelKernel<BFloat16> warpgroup_kernel_for<BFloat16, Pass::kQueries>(const Job<BFloat16>&,
                                                                              bool);
template PanelKernel<BFloat16> warpgroup_kernel_for<BFloat16, Pass::kKeys>(const Job<BFloat16>&,
                                                                           bool);

}  // namespace oarlock::gpu::attention
