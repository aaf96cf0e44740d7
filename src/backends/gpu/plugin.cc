// The GPU back end, as a device plug-in. nvcc builds it for CUDA, and hipcc for HIP.
#include "backends/gpu/kernels.h"

OARLOCK_EXTENSION(library) {
  oarlock::gpu::add_driver(library);
  oarlock::gpu::add_attention_kernels(library);
  oarlock::gpu::add_elementwise_kernels(library);
  oarlock::gpu::add_inverse_kernels(library);
  oarlock::gpu::add_linear_kernels(library);
}
