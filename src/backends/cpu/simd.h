// Vectors of floats and doubles: the compiler's vector extensions, and a few intrinsics.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "backends/cpu/target.h"

#if defined(OARLOCK_TARGET_AVX512) || defined(OARLOCK_TARGET_AVX2)
#include <immintrin.h>
#elif defined(OARLOCK_TARGET_NEON)
#include <arm_neon.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

OARLOCK_BEGIN_TARGET

// OARLOCK_INTRINSIC is an instruction that all three sets have, by its names on x86 and on ARM.
#if defined(OARLOCK_TARGET_AVX512)
inline constexpr int kVectorBytes = 64;
inline constexpr int kRegisters = 32;
// With every lane on, these are the plain instructions, whose GCC 12 intrinsics warn falsely.
#define OARLOCK_INTRINSIC(x86, arm, ...) _mm512_maskz_##x86(-1, __VA_ARGS__)
#elif defined(OARLOCK_TARGET_AVX2)
inline constexpr int kVectorBytes = 32;
inline constexpr int kRegisters = 16;
#define OARLOCK_INTRINSIC(x86, arm, ...) _mm256_##x86(__VA_ARGS__)
#elif defined(OARLOCK_TARGET_NEON)
inline constexpr int kVectorBytes = 16;
inline constexpr int kRegisters = 32;
#define OARLOCK_INTRINSIC(x86, arm, ...) arm(__VA_ARGS__)
#else
inline constexpr int kVectorBytes = 16;
inline constexpr int kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Doubles = double __attribute__((vector_size(kVectorBytes)));

template <class T>
struct VectorTraits;
template <>
struct VectorTraits<float> {
  using Vector = Floats;
  using Word = uint32_t;
  using Words = Word __attribute__((vector_size(kVectorBytes)));
};
template <>
struct VectorTraits<double> {
  using Vector = Doubles;
  using Word = uint64_t;
  using Words = Word __attribute__((vector_size(kVectorBytes)));
};
template <>
struct VectorTraits<int32_t> : VectorTraits<float> {
  using Vector = int32_t __attribute__((vector_size(kVectorBytes)));
};

template <class T>
using Vec = typename VectorTraits<T>::Vector;
template <class V>
using Lane = std::remove_cvref_t<decltype(V{}[0])>;
/// Unsigned integers as wide as V's lanes.
template <class V>
using WordsOf = typename VectorTraits<Lane<V>>::Words;
template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T>
OARLOCK_INLINE Vec<T> load(const T* from) {
  Vec<T> vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

// Not memcpy: a store of bytes may alias anything, so it would make the caller reload its pointers.
template <class T>
OARLOCK_INLINE void store(T* to, Vec<T> vector) {
  struct __attribute__((packed)) Unaligned {
    Vec<T> vector;
  };
  reinterpret_cast<Unaligned*>(to)->vector = vector;
}

template <class T>
OARLOCK_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};  // Unlike adding zero, subtracting it changes no value, and folds away.
}

template <class V, size_t... kLane>
OARLOCK_INLINE WordsOf<V> lane_numbers(std::index_sequence<kLane...>) {
  return WordsOf<V>{kLane...};
}

template <class V>
OARLOCK_INLINE WordsOf<V> lane_numbers() {
  return lane_numbers<V>(std::make_index_sequence<kLanes<Lane<V>>>());
}

// What differs between instruction sets, for Floats and for Doubles:
//   multiply_add(a, b, c)     a * b + c, with one rounding where the CPU can
//   max(a, b), min(a, b)      NaN if b is; where only a is NaN, either operand
//   select(bits, a, b)        lane i from a if bit i is set, else from b
//   load_first(from, n)       n lanes and then zeros, touching no memory past them
//   store_first(to, v, n)     likewise
//   square_root(v)

#if defined(OARLOCK_TARGET_AVX512)

OARLOCK_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a, b, c);
}
OARLOCK_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) {
  return _mm512_fmadd_pd(a, b, c);
}
OARLOCK_INLINE Floats select(uint32_t bits, Floats a, Floats b) {
  return _mm512_mask_blend_ps(bits, b, a);
}
OARLOCK_INLINE Doubles select(uint32_t bits, Doubles a, Doubles b) {
  return _mm512_mask_blend_pd(bits, b, a);
}
OARLOCK_INLINE Floats load_first(const float* from, int count) {
  return _mm512_maskz_loadu_ps((1U << count) - 1, from);
}
OARLOCK_INLINE Doubles load_first(const double* from, int count) {
  return _mm512_maskz_loadu_pd((1U << count) - 1, from);
}
OARLOCK_INLINE void store_first(float* to, Floats vector, int count) {
  _mm512_mask_storeu_ps(to, (1U << count) - 1, vector);
}
OARLOCK_INLINE void store_first(double* to, Doubles vector, int count) {
  _mm512_mask_storeu_pd(to, (1U << count) - 1, vector);
}

#else

template <class V>
OARLOCK_INLINE V select(uint32_t bits, V a, V b) {
  const WordsOf<V> own = (WordsOf<V>{} + 1) << lane_numbers<V>();
  return (own & bits) == own ? a : b;
}

template <class T>
OARLOCK_INLINE void store_first(T* to, Vec<T> vector, int count) {
  OARLOCK_UNROLL
  for (int lane = 0; lane < kLanes<T>; ++lane) {
    if (lane < count) to[lane] = vector[lane];
  }
}

#if defined(OARLOCK_TARGET_AVX2)

OARLOCK_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}
OARLOCK_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) {
  return _mm256_fmadd_pd(a, b, c);
}
OARLOCK_INLINE Floats load_first(const float* from, int count) {
  const auto wanted = lane_numbers<Floats>() < static_cast<uint32_t>(count);
  return _mm256_maskload_ps(from, reinterpret_cast<__m256i>(wanted));
}
OARLOCK_INLINE Doubles load_first(const double* from, int count) {
  const auto wanted = lane_numbers<Doubles>() < static_cast<uint64_t>(count);
  return _mm256_maskload_pd(from, reinterpret_cast<__m256i>(wanted));
}

#else

template <class T>
OARLOCK_INLINE Vec<T> load_first(const T* from, int count) {
  Vec<T> vector{};
  OARLOCK_UNROLL
  for (int lane = 0; lane < kLanes<T>; ++lane) {
    if (lane < count) vector[lane] = from[lane];
  }
  return vector;
}

#if defined(OARLOCK_TARGET_NEON)

OARLOCK_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return vfmaq_f32(c, a, b);
}
OARLOCK_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) {
  return vfmaq_f64(c, a, b);
}

#else

template <class V>
OARLOCK_INLINE V multiply_add(V a, V b, V c) {
  return a * b + c;
}

#endif
#endif
#endif

#if defined(OARLOCK_INTRINSIC)

inline constexpr bool kFusesMultiplyAdd = true;

OARLOCK_INLINE Floats max(Floats a, Floats b) {
  return OARLOCK_INTRINSIC(max_ps, vmaxq_f32, a, b);
}
OARLOCK_INLINE Doubles max(Doubles a, Doubles b) {
  return OARLOCK_INTRINSIC(max_pd, vmaxq_f64, a, b);
}
OARLOCK_INLINE Floats min(Floats a, Floats b) {
  return OARLOCK_INTRINSIC(min_ps, vminq_f32, a, b);
}
OARLOCK_INLINE Doubles min(Doubles a, Doubles b) {
  return OARLOCK_INTRINSIC(min_pd, vminq_f64, a, b);
}
OARLOCK_INLINE Floats square_root(Floats vector) {
  return OARLOCK_INTRINSIC(sqrt_ps, vsqrtq_f32, vector);
}
OARLOCK_INLINE Doubles square_root(Doubles vector) {
  return OARLOCK_INTRINSIC(sqrt_pd, vsqrtq_f64, vector);
}

#else

inline constexpr bool kFusesMultiplyAdd = false;

template <class V>
OARLOCK_INLINE V max(V a, V b) {
  return a > b ? a : b;
}
template <class V>
OARLOCK_INLINE V min(V a, V b) {
  return a < b ? a : b;
}
template <class V>
OARLOCK_INLINE V square_root(V vector) {
  OARLOCK_UNROLL
  for (int lane = 0; lane < kLanes<Lane<V>>; ++lane) {
    vector[lane] = std::sqrt(vector[lane]);
  }
  return vector;
}

#endif

/// Keeps the compiler from putting off the work on `vector` until it is used.
template <class V>
OARLOCK_INLINE V in_order(V vector) {
#if defined(__x86_64__) && !defined(__clang__)
  asm volatile("" : "+v"(vector));
#endif
  return vector;
}

template <class V>
OARLOCK_INLINE V absolute(V vector) {
  return V(WordsOf<V>(vector) & (~WordsOf<V>{} >> 1));
}

/// The first `count` lanes from a, the rest from b. `count` may be more than there are.
template <class V>
OARLOCK_INLINE V select_first(int count, V a, V b) {
  using Word = typename VectorTraits<Lane<V>>::Word;
  return lane_numbers<V>() < static_cast<Word>(count) ? a : b;
}

/// Lane i is lane Pick::from(i, lanes) of a followed by b.
template <class Pick, class V, size_t... kLane>
OARLOCK_INLINE V shuffle(V a, V b, std::index_sequence<kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::from(kLane, sizeof...(kLane))...);
#else
  return __builtin_shuffle(a, b, WordsOf<V>{Pick::from(kLane, sizeof...(kLane))...});
#endif
}

template <class Pick, class V>
OARLOCK_INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, std::make_index_sequence<kLanes<Lane<V>>>());
}

OARLOCK_END_TARGET
