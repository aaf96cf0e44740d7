// The parts of the plug-in.
#pragma once

#include "oarlock/extension.h"

namespace oarlock::gpu {

void add_driver(extension::Library& library);
void add_attention_kernels(extension::Library& library);
void add_elementwise_kernels(extension::Library& library);
void add_inverse_kernels(extension::Library& library);
void add_linear_kernels(extension::Library& library);

}  // namespace oarlock::gpu
