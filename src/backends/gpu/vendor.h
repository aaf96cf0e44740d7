// All that differs between CUDA and HIP, and between their chips.
//
// One library serves several chips, so kWarp and the kHas constants hold only in device code. The
// host asks Queue::chip(), and no layout that both sides know may depend on them.
#pragma once

// Each vendor gives these. Every lane that has not returned must reach those that span a warp.
//
//   shuffle_word(word, lane), shuffle_word_xor(word, lanes), ballot(flag), sync_warp()
//   widen(half), narrow_pair(low, high, Half)   exactly; and to nearest, with ties to even
//   quick_exp2(x), quick_inverse(x)             to 2 units in the last place
//   dot4(a, b, sum)                             of four signed bytes
//   start_copy(shared, global, is_there)        16 aligned bytes, or else zeros
//   finish_copies()                             this thread's; others see them after a barrier
//
// The matrix unit multiplies tiles of 16 lines of 32 bytes, which lie in shared memory at multiples
// of 16 bytes. A lane holds kItems of the 16 x 16 sums, at row_of(item) and column_of(item). A left
// operand of 16-bit floats is spread in the same way, two items to a word.
//
//   load_left(tile, stride)               lines are the result's rows; the stride is in bytes
//   load_right(tile, stride)              lines are the result's columns
//   load_right_transposed(tile, stride)   lines run along the result's rows; 16-bit floats only
//   multiply_add(sums, left, right, T)    float sums of Float16 or BFloat16, int32_t of int8_t

#if defined(OARLOCK_WITH_HIP)
#include "backends/gpu/vendor/amd.h"
#else
#include "backends/gpu/vendor/nvidia.h"
#endif

namespace oarlock::gpu {

#if defined(OARLOCK_MATRIX_UNIT)
inline constexpr bool kHasMatrixUnit = true;
#else
inline constexpr bool kHasMatrixUnit = false;
#endif

// See warpgroups.h. Code for plain sm_90 lacks them.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
inline constexpr bool kHasWarpgroups = true;
#else
inline constexpr bool kHasWarpgroups = false;
#endif

/// To 2^-11 of itself.
OARLOCK_DEVICE float rough_tanh(float value) {
#if defined(OARLOCK_WITH_HIP)
  return tanhf(value);
#else
  return ptx::tanh_approx(value);
#endif
}

/// A NaN in `value` stays.
template <class T>
OARLOCK_DEVICE T larger_or_nan(T value, T floor) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, float>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(floor));
  } else {
    value = value < floor ? floor : value;
  }
  return value;
#else
  return value < floor ? floor : value;
#endif
}

/// 16 aligned bytes of an input, or else zeros. With a branch for each, nvcc would not have several
/// loads under way.
OARLOCK_DEVICE uint4 load_or_zeros(const void* from, bool is_there) {
  uint4 words{0, 0, 0, 0};
#if defined(OARLOCK_WITH_HIP) || defined(OARLOCK_GPU_EMULATED)
  if (is_there) words = *static_cast<const uint4*>(from);
#else
  asm volatile(
      "{ .reg .pred is_there; setp.ne.b32 is_there, %5, 0;"
      "  @is_there ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
      : "l"(from), "r"(is_there ? 1 : 0));
#endif
  return words;
}

// For the chips that have no instructions for these.
#if defined(OARLOCK_WITH_HIP) || !defined(OARLOCK_MATRIX_UNIT)
OARLOCK_DEVICE uint32_t round_to_bfloat16(float value) {
  const auto word = bits_as<uint32_t>(value);
  const bool is_nan = (word & 0x7fffffff) > 0x7f800000;
  return (is_nan ? word | 0x400000 : word + 0x7fff + (word >> 16 & 1)) >> 16;
}
OARLOCK_DEVICE uint32_t narrow_pair(float low, float high, BFloat16) {
  return round_to_bfloat16(low) | round_to_bfloat16(high) << 16;
}
OARLOCK_DEVICE void start_copy(void* to, const void* from, bool is_there) {
  *static_cast<uint4*>(to) = is_there ? *static_cast<const uint4*>(from) : uint4{0, 0, 0, 0};
}
OARLOCK_DEVICE void finish_copies() {}
#endif

OARLOCK_DEVICE float widen(BFloat16 value) {
  return bits_as<float>(uint32_t{value.bits} << 16);
}

}  // namespace oarlock::gpu
