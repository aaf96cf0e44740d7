// A plug-in of attention and top_keys alone, which is quicker to build.
#include "oarlock/extension.h"

namespace oarlock::gpu {
void add_driver(extension::Library& library);
void add_attention_kernels(extension::Library& library);
void add_top_keys_kernels(extension::Library& library);
}  // namespace oarlock::gpu

OARLOCK_EXTENSION(library) {
  oarlock::gpu::add_driver(library);
  oarlock::gpu::add_attention_kernels(library);
  oarlock::gpu::add_top_keys_kernels(library);
}
