// Inline code that the CPU's kernels and the GPU's share, so that they give the same bits.
#pragma once

#if defined(__CUDACC__) || defined(__HIPCC__)
#define OARLOCK_PORTABLE __device__ inline
#else
#define OARLOCK_PORTABLE inline
#endif
