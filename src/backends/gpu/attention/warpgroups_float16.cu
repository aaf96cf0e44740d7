#include "backends/gpu/attention/warpgroup_path.h"

namespace oarlock::gpu::attention {

template PanelKernel<Float16> warpgroup_kernel_for<Float16, Pass::kForward>(const Job<Float16>&,
                                                                            bool);
template PanelKernel<Float16> warpgroup_kernel_for<Float16, Pass::kQueries>(const Job<Float16>&,
                                                                            bool);
template PanelKernel<Float16> warpgroup_kernel_for<Float16, Pass::kKeys>(const Job<Float16>&, bool);

}  // namespace oarlock::gpu::attention
