// A plug-in of attention alone, which is quicker to build.
#include "backends/gpu/kernels.h"

OARLOCK_EXTENSION(library) {
  oarlock::gpu::add_driver(library);
  oarlock::gpu::add_attention_kernels(library);
}
