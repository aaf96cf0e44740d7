// The drivers, which are compiled once and run on any instruction set's micro-kernels.
#pragma once

#include "backends/cpu/elementwise/micro_kernels.h"
#include "backends/cpu/gather/micro_kernels.h"
#include "core/call.h"

namespace oarlock::cpu::gather {

void run_matmul(Call& call, const Kernels& kernels);
void run_matmul_backward(Call& call, const Kernels& kernels);
void run_sampled(Call& call, const Kernels& kernels);
void run_sampled_backward(Call& call, const Kernels& kernels,
                          const elementwise::ElementwiseKernels& of_elements);

void run_edges(Call& call, const Kernels& kernels);
void run_edges_backward(Call& call, const Kernels& kernels);

void run_weights(Call& call, const Kernels& kernels);
void run_weights_backward(Call& call, const Kernels& kernels);

}  // namespace oarlock::cpu::gather
