// The GPU back end, as a device plug-in. nvcc builds it for CUDA, and hipcc for HIP.
#include "backends/listing.h"
#include "oarlock/extension.h"

namespace oarlock::gpu {

void add_all(extension::Library& library) {
  OARLOCK_ADD(driver, library);
  OARLOCK_ADD(attention_kernels, library);
  OARLOCK_ADD(top_keys_kernels, library);
  OARLOCK_ADD(elementwise_kernels, library);
  OARLOCK_ADD(gather_kernels, library);
  OARLOCK_ADD(inverse_kernels, library);
  OARLOCK_ADD(factor_kernels, library);
  OARLOCK_ADD(linear_kernels, library);
}

}  // namespace oarlock::gpu

OARLOCK_EXTENSION(library) {
  oarlock::gpu::add_all(library);
}
