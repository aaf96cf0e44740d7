// The micro-kernels of the instruction set that is being compiled.
#pragma once

#include "backends/cpu/linear/micro_kernels.h"
#include "backends/cpu/target.h"

namespace oarlock::cpu::OARLOCK_TARGET {

const MicroKernels& micro_kernels();

// These are described in StorageKernels and FloatKernels.
template <class Storage>
void gather(const Patch& from, void* to, int64_t stride);
template <class Storage>
void put(const void* sums, int64_t count, std::byte* to);
template <class T>
double quantize(const T* row, int64_t count, Form form, std::byte* to, int64_t stride);
template <class T>
void finish(const Finish<T>& job);
template <class T>
void differentiate(Activation activation, const T* grad, T* z, int64_t count);

}  // namespace oarlock::cpu::OARLOCK_TARGET
