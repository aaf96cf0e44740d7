// Stands in for HIP's header. The operands' layouts are those of AMD's CDNA2 manual.
#pragma once

#define EMULATED(name) hip##name

#include <array>

#include "../runtime.h"
#include "oarlock/half.h"

inline constexpr auto hipErrorOutOfMemory = emulator::kOutOfMemory;
inline constexpr auto hipDeviceAttributeMultiprocessorCount = emulator::kProcessorCount;
inline constexpr auto hipDeviceAttributeMemoryPoolsSupported = emulator::kHasPools;
inline constexpr auto hipDeviceAttributeWarpSize = emulator::kLaneCount;
inline constexpr auto hipDeviceAttributeMaxGridDimX = emulator::kBlockLimit;
inline constexpr auto hipDeviceAttributeMaxSharedMemoryPerBlock = emulator::kSharedLimit;

template <class... Parameters>
void hipLaunchKernelGGL(void (*kernel)(Parameters...), dim3 blocks, dim3 threads, size_t shared,
                        hipStream_t stream, const Parameters&... arguments) {
  emulator::last_error =
      emulator::launch(blocks.x, threads.x, shared, stream, [&] { kernel(arguments...); });
}

namespace emulator {

/// 16 x 16, over a depth of 4 for each T in an operand. Lane 16q + r holds the qth part along k, of
/// A's row r and of B's column r. Of the result, it holds rows 4q to 4q + 3 of column r.
template <class T, class Operand, class Sums>
Sums mfma(Operand a, Operand b, Sums sums) {
  constexpr int kDepth = sizeof(Operand) / sizeof(T);
  auto own = widened<T>(std::array{a, b});
  if constexpr (sizeof(T) == 2) {
    // As gfx90a does.
    const float least = std::is_same_v<T, oarlock::Float16> ? 0x1p-14F : 0x1p-126F;
    std::ranges::replace_if(
        own, [&](float value) { return std::fabs(value) < least; }, 0.0F);
  }
  const Post* posts = meet_whole_warp("mfma", own);
  for (int item = 0; item < 4; ++item) {
    double sum = sums[item];
    for (int quarter = 0; quarter < 4; ++quarter) {
      const auto& left = posts[quarter * 16 + lane() / 16 * 4 + item].as<decltype(own)>();
      const auto& right = posts[quarter * 16 + lane() % 16].as<decltype(own)>();
      for (int k = 0; k < kDepth; ++k) {
        sum += static_cast<double>(left[k]) * right[kDepth + k];
      }
    }
    sums[item] = rounded_sum<T>(sum);
  }
  return sums;
}

}  // namespace emulator

// NOLINTBEGIN(bugprone-reserved-identifier): these are the vendor's names.
inline uint32_t __shfl(uint32_t word, int lane) {
  return emulator::shuffle(word, lane);
}
inline uint32_t __shfl_xor(uint32_t word, int bits) {
  return emulator::shuffle(word, emulator::lane() ^ bits);
}
inline uint64_t __ballot(int flag) {
  return emulator::ballot(flag != 0);
}
#define __builtin_amdgcn_fence(order, scope)
#define __builtin_amdgcn_wave_barrier() emulator::meet_warp("a warp's barrier", 0)
#define __builtin_amdgcn_sdot4(a, b, sum, clamps) emulator::dot4(a, b, sum)
#define __builtin_amdgcn_mfma_f32_16x16x4f32(a, b, sums, ...) \
  emulator::mfma<float, float>(a, b, sums)
#define __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, sums, ...) \
  emulator::mfma<oarlock::Float16>(a, b, sums)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, sums, ...) \
  emulator::mfma<oarlock::BFloat16>(a, b, sums)
#define __builtin_amdgcn_mfma_i32_16x16x16i8(a, b, sums, ...) emulator::mfma<int8_t>(a, b, sums)
// NOLINTEND(bugprone-reserved-identifier)
