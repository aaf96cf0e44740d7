// Loads and stores of 16-bit floats, which widen to a vector of floats and narrow from one.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

#include "backends/cpu/simd.h"
#include "core/floats.h"

OARLOCK_BEGIN_TARGET

/// The bits of as many halves as a vector has floats.
using HalfBits = uint16_t __attribute__((vector_size(kVectorBytes / 2)));
using FloatBits = WordsOf<Floats>;

// What differs between instruction sets:
//   widen(bits, Half)             exactly
//   narrow(floats, Half)          to nearest, with ties to even, as Half's constructor does
//   load_first_bits(from, n)      n lanes and then zeros, touching no memory past them; n > 0
//   store_first_bits(to, v, n)    likewise

/// Each lane is below 2^16.
OARLOCK_INLINE HalfBits low_halves(FloatBits words) {
#if defined(OARLOCK_TARGET_AVX2)
  return HalfBits(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(words)),
                                   _mm256_extracti128_si256(__m256i(words), 1)));
#else
  return __builtin_convertvector(words, HalfBits);
#endif
}

OARLOCK_INLINE HalfBits narrow(Floats vector, BFloat16) {
  const auto words = FloatBits(vector);
  const FloatBits rounded = words + 0x7fff + (words >> 16 & 1);
  // NOLINTNEXTLINE(misc-redundant-expression): only a NaN differs from itself.
  return low_halves((vector != vector ? words | 0x400000 : rounded) >> 16);
}

#if defined(OARLOCK_TARGET_AVX512)

OARLOCK_INLINE Floats widen(HalfBits bits, Float16) {
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(bits));
}
// One permutation, where extending and shifting would be two steps.
OARLOCK_INLINE Floats widen(HalfBits bits, BFloat16) {
  return Floats(_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, __m512i(lane_numbers<Floats>() << 16),
                                               _mm512_castsi256_si512(__m256i(bits))));
}
OARLOCK_INLINE HalfBits narrow(Floats vector, Float16) {
  return HalfBits(_mm512_maskz_cvtps_ph(0xffff, vector, _MM_FROUND_TO_NEAREST_INT));
}
OARLOCK_INLINE HalfBits load_first_bits(const uint16_t* from, int count) {
  return HalfBits(_mm256_maskz_loadu_epi16((1U << count) - 1, from));
}
OARLOCK_INLINE void store_first_bits(uint16_t* to, HalfBits bits, int count) {
  _mm256_mask_storeu_epi16(to, (1U << count) - 1, __m256i(bits));
}

#else

OARLOCK_INLINE void store_first_bits(uint16_t* to, HalfBits bits, int count) {
  OARLOCK_UNROLL
  for (int lane = 0; lane < kLanes<float>; ++lane) {
    if (lane < count) to[lane] = bits[lane];
  }
}

#if defined(OARLOCK_TARGET_AVX2)

OARLOCK_INLINE Floats widen(HalfBits bits, Float16) {
  return _mm256_cvtph_ps(__m128i(bits));
}
// The broadcast is part of the load, which leaves one shuffle.
OARLOCK_INLINE Floats widen(HalfBits bits, BFloat16) {
  const FloatBits picks = lane_numbers<Floats>() * 0x02020000 + 0x01008080;
  return Floats(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(bits)), __m256i(picks)));
}
OARLOCK_INLINE HalfBits narrow(Floats vector, Float16) {
  return HalfBits(_mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT));
}
// A mask takes whole pairs, so the last value comes by itself.
OARLOCK_INLINE HalfBits load_first_bits(const uint16_t* from, int count) {
  const HalfBits lanes{0, 1, 2, 3, 4, 5, 6, 7};
  const auto last = static_cast<uint16_t>(count - 1);
  const auto pairs = HalfBits(
      _mm_maskload_epi32(reinterpret_cast<const int*>(from), __m128i((lanes | 1) <= last)));
  return lanes == last ? HalfBits{} + from[last] : pairs;
}

#else

OARLOCK_INLINE HalfBits load_first_bits(const uint16_t* from, int count) {
  HalfBits bits{};
  OARLOCK_UNROLL
  for (int lane = 0; lane < kLanes<float>; ++lane) {
    if (lane < count) bits[lane] = from[lane];
  }
  return bits;
}

#if defined(OARLOCK_TARGET_NEON)

OARLOCK_INLINE Floats widen(HalfBits bits, Float16) {
  return vcvt_f32_f16(vreinterpret_f16_u16(bits));
}
OARLOCK_INLINE Floats widen(HalfBits bits, BFloat16) {
  return vreinterpretq_f32_u32(vshll_n_u16(bits, 16));
}
OARLOCK_INLINE HalfBits narrow(Floats vector, Float16) {
  return vreinterpret_u16_f16(vcvt_f16_f32(vector));
}

#else

OARLOCK_INLINE Floats widen(HalfBits bits, BFloat16) {
#if defined(__x86_64__)
  const __m128i low = _mm_cvtsi64_si128(std::bit_cast<int64_t>(bits));
  return Floats(_mm_unpacklo_epi16(__m128i{}, low));
#else
  return Floats(__builtin_convertvector(bits, FloatBits) << 16);
#endif
}

// These two are Float16's own conversions, with every branch taken.
OARLOCK_INLINE Floats widen(HalfBits bits, Float16) {
  constexpr int32_t kGap = Float16::kBiasGap;
  const auto words = FloatBits(widen(bits, BFloat16()));
  const auto size = Vec<int32_t>((words & 0x7fffffff) >> 3);
  const Floats subnormal = __builtin_convertvector(size, Floats) * 0x1p-37F;
  const Vec<int32_t> normal = size + kGap + ((size >= 0x7c00 << 13) & kGap);
  return Floats(FloatBits(size < 0x400 << 13 ? subnormal : Floats(normal)) | (words & 0x80000000));
}
OARLOCK_INLINE HalfBits narrow(Floats vector, Float16) {
  const auto words = FloatBits(vector);
  const FloatBits size = words & 0x7fffffff;
  const auto order = Vec<int32_t>(size);
  const FloatBits special = 0x7c00 | (FloatBits(order > 0x7f800000) & 0x200);
  const FloatBits subnormal = FloatBits(Floats(size) + 0.5F) & 0x7ff;
  const FloatBits normal = (size - Float16::kBiasGap + 0xfff + (size >> 13 & 1)) >> 13;
  const FloatBits finite = order < 0x38800000 ? subnormal : normal;
  return low_halves((order >= 0x47800000 ? special : finite) | (words >> 16 & 0x8000));
}

#endif
#endif
#endif

template <HalfFloat Half>
OARLOCK_INLINE Floats load(const Half* from) {
  HalfBits bits;
  std::memcpy(&bits, from, sizeof bits);
  return widen(bits, Half());
}

template <HalfFloat Half>
OARLOCK_INLINE Floats load_first(const Half* from, int count) {
  return widen(load_first_bits(reinterpret_cast<const uint16_t*>(from), count), Half());
}

template <HalfFloat Half>
OARLOCK_INLINE void store(Half* to, Floats vector) {
  const HalfBits bits = narrow(vector, Half());
  std::memcpy(static_cast<void*>(to), &bits, sizeof bits);
}

template <HalfFloat Half>
OARLOCK_INLINE void store_first(Half* to, Floats vector, int count) {
  store_first_bits(reinterpret_cast<uint16_t*>(to), narrow(vector, Half()), count);
}

OARLOCK_END_TARGET
