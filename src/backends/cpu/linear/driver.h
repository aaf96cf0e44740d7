// The linear layer on any instruction set's micro-kernels.
#pragma once

#include "backends/cpu/linear/micro_kernels.h"
#include "ops/linear/problem.h"

namespace oarlock::cpu {

/// Writes the layer's output to y, whose rows are contiguous. T is the type of the sums.
template <class T>
void run_layer(const layer::Problem& problem, const MutableRows& y, const MicroKernels& kernels);

template <class T>
void linear_backward(Call& call, const MicroKernels& kernels);

}  // namespace oarlock::cpu
