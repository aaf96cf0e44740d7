// Vectors of 32-bit words: the integer products, and the way from integers to floats.
#pragma once

#include <cstdint>
#include <cstring>

#include "backends/cpu/simd.h"

OARLOCK_BEGIN_TARGET

using Ints = Vec<int32_t>;
using Shorts = int16_t __attribute__((vector_size(kVectorBytes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(kVectorBytes)));

// What differs between instruction sets:
//   dot_pairs(sums, x, w)    adds the products of each word's two int16 values
//   dot_quads(sums, x, w)    likewise for four int8 values, none of them -128. Where kByteOffset is
//                            not 0, x holds unsigned bytes with that added to each.
//   to_floats(low, high)     rounds two vectors of doubles into one of floats
// In both products, all the words of x are the same.

// VNNI needs the offset. The baseline takes it too, so that every machine tests that way through.
#if defined(OARLOCK_TARGET_AVX512VNNI) || defined(OARLOCK_TARGET_AVXVNNI) || \
    defined(OARLOCK_TARGET_BASELINE)
inline constexpr int kByteOffset = 128;
#else
inline constexpr int kByteOffset = 0;
#endif

/// Whether the instruction that multiplies also adds to `sums`.
#if defined(OARLOCK_EXTENDS) || defined(OARLOCK_TARGET_NEON)
inline constexpr bool kDotsAccumulate = true;
#else
inline constexpr bool kDotsAccumulate = false;
#endif

// GCC 12 moves integer sums between registers at every step, and spills them. Naming the
// instruction stops that, here and in AVX-512's dot products.
OARLOCK_INLINE Ints add_in_place(Ints sums, Ints terms) {
#if (defined(OARLOCK_TARGET_AVX512) || defined(OARLOCK_TARGET_AVX2)) && !defined(__clang__)
  asm volatile("vpaddd %1, %0, %0" : "+v"(sums) : "v"(terms));
  return sums;
#else
  return sums + terms;
#endif
}

#if defined(OARLOCK_TARGET_AVX512)

OARLOCK_INLINE Ints dot_pairs(Ints sums, Ints x, Ints w) {
#if defined(OARLOCK_TARGET_AVX512VNNI)
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(x), "v"(w));
  return sums;
#else
  return sums + Ints(_mm512_madd_epi16(__m512i(x), __m512i(w)));
#endif
}

OARLOCK_INLINE Ints dot_quads(Ints sums, Ints x, Ints w) {
#if defined(OARLOCK_TARGET_AVX512VNNI)
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(x), "v"(w));
  return sums;
#else
  // With w's signs moved to x, two products come to at most 2 * 127², which does not saturate.
  const __m512i moved =
      _mm512_mask_sub_epi8(__m512i(x), _mm512_movepi8_mask(__m512i(w)), __m512i{}, __m512i(x));
  const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(__m512i(w)), moved);
  return dot_pairs(sums, splat(0x10001), Ints(pairs));
#endif
}

OARLOCK_INLINE Floats to_floats(Doubles low, Doubles high) {
  const __m512 half = _mm512_maskz_broadcast_f32x8(0xffff, _mm512_maskz_cvtpd_ps(0xff, low));
  return _mm512_insertf32x8(half, _mm512_maskz_cvtpd_ps(0xff, high), 1);
}

OARLOCK_INLINE Doubles load_as_doubles(const int32_t* from) {
  return _mm512_maskz_cvtepi32_pd(0xff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

#elif defined(OARLOCK_TARGET_AVX2)

OARLOCK_INLINE Ints dot_pairs(Ints sums, Ints x, Ints w) {
#if defined(OARLOCK_TARGET_AVXVNNI)
  return Ints(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(x), __m256i(w)));
#else
  return sums + Ints(_mm256_madd_epi16(__m256i(x), __m256i(w)));
#endif
}

/// The products of unsigned and signed bytes, added in pairs and clamped to 16 bits.
OARLOCK_INLINE Shorts saturated_pairs(Ints unsigned_bytes, Ints signed_bytes) {
  return Shorts(_mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
}

OARLOCK_INLINE Ints dot_quads(Ints sums, Ints x, Ints w) {
#if defined(OARLOCK_TARGET_AVXVNNI)
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(x), __m256i(w)));
#else
  // With w's signs moved to x, two products come to at most 2 * 127², which does not saturate.
  const auto moved = Ints(_mm256_sign_epi8(__m256i(x), __m256i(w)));
  const Shorts pairs = saturated_pairs(Ints(_mm256_abs_epi8(__m256i(w))), moved);
  return dot_pairs(sums, splat(0x10001), Ints(pairs));
#endif
}

OARLOCK_INLINE Floats to_floats(Doubles low, Doubles high) {
  return _mm256_set_m128(_mm256_cvtpd_ps(high), _mm256_cvtpd_ps(low));
}

OARLOCK_INLINE Doubles load_as_doubles(const int32_t* from) {
  return _mm256_cvtepi32_pd(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

#elif defined(OARLOCK_TARGET_NEON)

OARLOCK_INLINE Ints dot_pairs(Ints sums, Ints x, Ints w) {
  const int16x8_t pair = vreinterpretq_s16_s32(x);
  return vmlal_laneq_s16(vmlal_laneq_s16(sums, vmovn_s32(w), pair, 0), vshrn_n_s32(w, 16), pair, 1);
}

OARLOCK_INLINE Ints dot_quads(Ints sums, Ints x, Ints w) {
#if defined(OARLOCK_TARGET_NEONDOT)
  // Older Clangs declare the intrinsic only if the whole file may use the instruction.
  asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(x), "w"(w));
  return sums;
#else
  // Bytes 0 and 1 of each word in one half, and 2 and 3 in the other: two products fit in 16 bits.
  const auto low = [](Ints words) { return vreinterpret_s8_s16(vmovn_s32(words)); };
  const auto high = [](Ints words) { return vreinterpret_s8_s16(vshrn_n_s32(words, 16)); };
  return vpadalq_s16(sums, vmlal_s8(vmull_s8(low(x), low(w)), high(x), high(w)));
#endif
}

OARLOCK_INLINE Floats to_floats(Doubles low, Doubles high) {
  return vcvt_high_f32_f64(vcvt_f32_f64(low), high);
}

OARLOCK_INLINE Doubles load_as_doubles(const int32_t* from) {
  return vcvtq_f64_s64(vmovl_s32(vld1_s32(from)));
}

#else

struct Halves {
  Ints even;
  Ints odd;
};

/// The even and the odd halves of each lane, widened as lanes of Signed would be.
template <class Signed, class Unsigned>
OARLOCK_INLINE Halves halves(Ints words) {
  constexpr int kBits = 4 * sizeof(Signed{}[0]);
  return {Ints(Signed(Unsigned(words) << kBits) >> kBits), Ints(Signed(words) >> kBits)};
}

OARLOCK_INLINE Ints dot_pairs(Ints sums, Ints x, Ints w) {
#if defined(__SSE2__)
  return sums + Ints(_mm_madd_epi16(__m128i(x), __m128i(w)));
#else
  const auto [x_even, x_odd] = halves<Ints, WordsOf<Ints>>(x);
  const auto [w_even, w_odd] = halves<Ints, WordsOf<Ints>>(w);
  return sums + x_even * w_even + x_odd * w_odd;
#endif
}

OARLOCK_INLINE Ints dot_quads(Ints sums, Ints x, Ints w) {
  const auto [x_even, x_odd] = halves<UnsignedShorts, UnsignedShorts>(x);
  const auto [w_even, w_odd] = halves<Shorts, UnsignedShorts>(w);
  return dot_pairs(dot_pairs(sums, x_even, w_even), x_odd, w_odd);
}

OARLOCK_INLINE Floats to_floats(Doubles low, Doubles high) {
  return Floats{static_cast<float>(low[0]), static_cast<float>(low[1]), static_cast<float>(high[0]),
                static_cast<float>(high[1])};
}

OARLOCK_INLINE Doubles load_as_doubles(const int32_t* from) {
  return Doubles{static_cast<double>(from[0]), static_cast<double>(from[1])};
}

#endif

OARLOCK_END_TARGET
