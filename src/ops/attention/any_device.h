#pragma once

/// For a function that the CPU's kernels and the GPU's share.
#if defined(__CUDACC__) || defined(__HIPCC__)
#define OARLOCK_ON_ANY_DEVICE __host__ __device__ inline __attribute__((always_inline))
#else
#define OARLOCK_ON_ANY_DEVICE inline __attribute__((always_inline))
#endif
