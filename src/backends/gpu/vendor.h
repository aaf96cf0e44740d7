// All that differs between CUDA and HIP, and between their chips.
//
// One library serves several chips, so kWarp and the kHas constants hold only in device code. The
// host asks Queue::chip(), and no layout that both sides know may depend on them.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "oarlock/abi.h"
#include "oarlock/half.h"

#if defined(OARLOCK_WITH_HIP)
#include <hip/hip_runtime.h>
/// One of the runtime's names that differ only in their prefix.
#define OARLOCK_GPU(name) hip##name
#else
#include <cuda_runtime.h>
#define OARLOCK_GPU(name) cuda##name
#endif

#define OARLOCK_DEVICE __device__ __forceinline__
#define OARLOCK_ANYWHERE __host__ __device__ __forceinline__
#if defined(OARLOCK_GPU_EMULATED)
#define OARLOCK_UNROLL
#define OARLOCK_ROLLED
#else
#define OARLOCK_UNROLL _Pragma("unroll")
/// For a loop that is not worth the registers and the compile time that unrolling would take.
#define OARLOCK_ROLLED _Pragma("unroll 1")
#endif

namespace oarlock::gpu {

template <class To, class From>
OARLOCK_ANYWHERE To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

/// The block's shared memory, which starts with no particular value.
template <class T>
OARLOCK_DEVICE T* shared_memory() {
#if defined(OARLOCK_GPU_EMULATED)
  void* memory = emulator::shared_bytes();
#else
  extern __shared__ __attribute__((aligned(16))) unsigned char memory[];
#endif
  return reinterpret_cast<T*>(memory);
}

/// The same, at a multiple of 1,024 bytes.
template <class T>
OARLOCK_DEVICE T* aligned_shared_memory() {
#if defined(OARLOCK_GPU_EMULATED)
  void* aligned_memory = emulator::shared_bytes();
#else
  extern __shared__ __attribute__((aligned(1024))) unsigned char aligned_memory[];
#endif
  return reinterpret_cast<T*>(aligned_memory);
}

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

inline constexpr const char* kDeviceName = "hip";
inline constexpr int32_t kDeviceType = OARLOCK_HIP;
#if defined(__AMDGCN_WAVEFRONT_SIZE)  // Later compilers lack it.
inline constexpr int kWarp = __AMDGCN_WAVEFRONT_SIZE;
#elif defined(__GFX9__) || !defined(__HIP_DEVICE_COMPILE__)
inline constexpr int kWarp = 64;
#else
inline constexpr int kWarp = 32;
#endif
inline constexpr bool kCopiesInBackground = false;
#if defined(__gfx90a__) || defined(__gfx942__)
#define OARLOCK_MATRIX_UNIT 1
#endif
/// Whether it takes the subnormals of 16-bit floats for zero.
#if defined(__gfx90a__)
inline constexpr bool kMatrixUnitDropsSubnormals = true;
#else
inline constexpr bool kMatrixUnitDropsSubnormals = false;
#endif

// ROCm 7.2 has been seen to zero live buffers when its pool gives memory back.
inline constexpr uint64_t kPoolKeepsBytes = UINT64_MAX;
// Asking about an event looks at its stream, which may by then be captured or destroyed.
inline constexpr bool kEventsNeedTheirStream = true;
inline constexpr auto kOutOfMemory = hipErrorOutOfMemory;
inline constexpr auto kProcessorsAttribute = hipDeviceAttributeMultiprocessorCount;
inline constexpr auto kWarpAttribute = hipDeviceAttributeWarpSize;
inline constexpr auto kPoolsAttribute = hipDeviceAttributeMemoryPoolsSupported;
inline constexpr auto kBlocksAttribute = hipDeviceAttributeMaxGridDimX;
inline constexpr auto kSharedBytesAttribute = hipDeviceAttributeMaxSharedMemoryPerBlock;

template <class... Parameters>
hipError_t start_kernel(void (*kernel)(Parameters...), unsigned blocks, unsigned threads,
                        int shared, hipStream_t stream,
                        std::type_identity_t<Parameters>... arguments) {
  // From ROCm 7 on, another library's error stays until it is read.
  static_cast<void>(hipGetLastError());
  hipLaunchKernelGGL(kernel, dim3(blocks), dim3(threads), shared, stream, arguments...);
  return hipGetLastError();
}

/// ROCm 5 cannot tell when a graph is destroyed, so the object is never let go.
inline hipError_t give_to_graph(hipStream_t /*stream*/, void* /*object*/, void (*)(void*)) {
  return hipSuccess;
}

OARLOCK_DEVICE uint32_t shuffle_word(uint32_t word, int lane) {
  return __shfl(word, lane);
}
OARLOCK_DEVICE uint32_t shuffle_word_xor(uint32_t word, int lanes) {
  return __shfl_xor(word, lanes);
}
OARLOCK_DEVICE uint64_t ballot(bool flag) {
  return __ballot(flag ? 1 : 0);
}
OARLOCK_DEVICE void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

OARLOCK_DEVICE float widen(Float16 value) {
  return static_cast<float>(bits_as<_Float16>(value));
}
OARLOCK_DEVICE uint32_t narrow_pair(float low, float high, Float16) {
  return bits_as<uint16_t>(static_cast<_Float16>(low)) |
         uint32_t{bits_as<uint16_t>(static_cast<_Float16>(high))} << 16;
}
OARLOCK_DEVICE float quick_exp2(float power) {
  return exp2f(power);
}
OARLOCK_DEVICE float quick_inverse(float value) {
  return 1 / value;
}

OARLOCK_DEVICE int32_t dot4(uint32_t a, uint32_t b, int32_t sum) {
#if defined(__gfx906__) || defined(__gfx908__) || defined(OARLOCK_MATRIX_UNIT) || \
    defined(__gfx1030__)
  return __builtin_amdgcn_sdot4(static_cast<int32_t>(a), static_cast<int32_t>(b), sum, false);
#else
  for (int shift = 0; shift < 32; shift += 8) {
    sum += static_cast<int8_t>(a >> shift) * static_cast<int8_t>(b >> shift);
  }
  return sum;
#endif
}

namespace matrix {

inline constexpr int kItems = 4;
/// The lanes that share a row differ by this, and by twice this.
inline constexpr int kRowMateStep = 16;
inline constexpr int kRowsPerLane = 1;

OARLOCK_DEVICE constexpr int own_row_of(int /*item*/) {
  return 0;
}
OARLOCK_DEVICE int row_of(int /*item*/) {
  return static_cast<int>(threadIdx.x % 16);
}
OARLOCK_DEVICE int column_of(int item) {
  return static_cast<int>(threadIdx.x % 64 / 16 * 4) + item;
}

struct alignas(8) Operand {
  uint32_t words[2];
};

OARLOCK_DEVICE Operand load_left(const void* tile, int stride) {
  const int place = row_of(0) * stride + column_of(0) * 2;
  return *reinterpret_cast<const Operand*>(static_cast<const char*>(tile) + place);
}
OARLOCK_DEVICE Operand load_right(const void* tile, int stride) {
  return load_left(tile, stride);
}
OARLOCK_DEVICE Operand load_right_transposed(const void* tile, int stride) {
  uint16_t halves[kItems];
  OARLOCK_UNROLL
  for (int item = 0; item < kItems; ++item) {
    halves[item] = static_cast<const uint16_t*>(tile)[column_of(item) * (stride / 2) + row_of(0)];
  }
  return bits_as<Operand>(halves);
}

/// Of four Float16. Adding to a size sets its top bit: the first if it is not zero, and the second
/// if it is normal.
OARLOCK_DEVICE uint32_t subnormals_of(Operand halves) {
  uint32_t flags = 0;
  OARLOCK_UNROLL
  for (const uint32_t word : halves.words) {
    const uint32_t sizes = word & 0x7fff7fffU;
    flags |= (sizes + 0x7fff7fffU) ^ (sizes + 0x7c007c00U);
  }
  return flags & 0x80008000U;
}

// The operands are swapped, since the transposed product is spread as a left operand is.
template <class Sum, class T>
OARLOCK_DEVICE void multiply_add([[maybe_unused]] Sum (&sums)[kItems],
                                 [[maybe_unused]] Operand left, [[maybe_unused]] Operand right, T) {
#if defined(OARLOCK_MATRIX_UNIT)
  using Halves = _Float16 __attribute__((vector_size(8)));
  using Shorts = int16_t __attribute__((vector_size(8)));
  using Floats = float __attribute__((vector_size(16)));
  using Ints = int32_t __attribute__((vector_size(16)));
  auto all = bits_as<std::conditional_t<std::is_same_v<Sum, float>, Floats, Ints>>(sums);
  if constexpr (std::is_same_v<T, Float16>) {
    // The instruction for floats has a quarter of the rate, so it takes only the rare tile that
    // needs it.
    if (!kMatrixUnitDropsSubnormals ||
        ballot((subnormals_of(left) | subnormals_of(right)) != 0) == 0) {
      all = __builtin_amdgcn_mfma_f32_16x16x16f16(bits_as<Halves>(right), bits_as<Halves>(left),
                                                  all, 0, 0, 0);
    } else {
      OARLOCK_UNROLL
      for (int item = 0; item < kItems; ++item) {
        all = __builtin_amdgcn_mfma_f32_16x16x4f32(bits_as<Halves>(right)[item],
                                                   bits_as<Halves>(left)[item], all, 0, 0, 0);
      }
    }
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    all = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bits_as<Shorts>(right), bits_as<Shorts>(left),
                                                    all, 0, 0, 0);
  } else {
#if defined(__gfx942__)
    all = __builtin_amdgcn_mfma_i32_16x16x32_i8(bits_as<int64_t>(right), bits_as<int64_t>(left),
                                                all, 0, 0, 0);
#else
    OARLOCK_UNROLL
    for (int word = 0; word < 2; ++word) {
      all = __builtin_amdgcn_mfma_i32_16x16x16i8(bits_as<int32_t>(right.words[word]),
                                                 bits_as<int32_t>(left.words[word]), all, 0, 0, 0);
    }
#endif
  }
  OARLOCK_UNROLL
  for (int item = 0; item < kItems; ++item) {
    sums[item] = all[item];
  }
#endif
}

}  // namespace matrix

#else

inline constexpr const char* kDeviceName = "cuda";
inline constexpr int32_t kDeviceType = OARLOCK_CUDA;
inline constexpr int kWarp = 32;
inline constexpr bool kCopiesInBackground = true;
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#define OARLOCK_MATRIX_UNIT 1
#endif

inline constexpr uint64_t kPoolKeepsBytes = uint64_t{1} << 30;
inline constexpr bool kEventsNeedTheirStream = false;
inline constexpr auto kOutOfMemory = cudaErrorMemoryAllocation;
inline constexpr auto kProcessorsAttribute = cudaDevAttrMultiProcessorCount;
inline constexpr auto kWarpAttribute = cudaDevAttrWarpSize;
inline constexpr auto kPoolsAttribute = cudaDevAttrMemoryPoolsSupported;
inline constexpr auto kBlocksAttribute = cudaDevAttrMaxGridDimX;
inline constexpr auto kSharedBytesAttribute = cudaDevAttrMaxSharedMemoryPerBlockOptin;

template <class... Parameters>
cudaError_t start_kernel(void (*kernel)(Parameters...), unsigned blocks, unsigned threads,
                         int shared, cudaStream_t stream,
                         std::type_identity_t<Parameters>... arguments) {
  if (shared > 48 << 10) {
    // Always the chip's most, or one thread could lower it under another's launch.
    int device = 0;
    int most = 0;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&most, kSharedBytesAttribute, device);
    const cudaError_t status =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most);
    if (status != cudaSuccess) return status;
  }
  void* addresses[] = {&arguments...};
  return cudaLaunchKernel(kernel, dim3(blocks), dim3(threads), addresses, shared, stream);
}

/// To the graph that the stream is being captured into. Once it and its instances are gone, some
/// thread calls `let_go`, which must not call the runtime.
inline cudaError_t give_to_graph(cudaStream_t stream, void* object, void (*let_go)(void*)) {
  auto capture = cudaStreamCaptureStatusNone;
  cudaGraph_t graph = nullptr;
  cudaUserObject_t given = nullptr;
  cudaError_t status = cudaStreamGetCaptureInfo(stream, &capture, nullptr, &graph);
  if (status == cudaSuccess) {
    status = cudaUserObjectCreate(&given, object, let_go, 1, cudaUserObjectNoDestructorSync);
  }
  if (status != cudaSuccess) return status;
  return cudaGraphRetainUserObject(graph, given, 1, cudaGraphUserObjectMove);
}

// Single instructions. The emulator has its own of each.
#if !defined(OARLOCK_GPU_EMULATED)
namespace ptx {

OARLOCK_DEVICE float cvt_f32_f16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
OARLOCK_DEVICE uint16_t cvt_f16_f32(float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
OARLOCK_DEVICE uint32_t cvt_f16x2_f32(float high, float low) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
OARLOCK_DEVICE uint32_t cvt_bf16x2_f32(float high, float low) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
OARLOCK_DEVICE float ex2(float power) {
  float value;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(power));
  return value;
}
OARLOCK_DEVICE float rcp(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
OARLOCK_DEVICE float tanh_approx(float value) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

OARLOCK_DEVICE uint32_t shared_address(const void* place) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(place));
}
OARLOCK_DEVICE void cp_async(void* to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(bytes)
               : "memory");
}
OARLOCK_DEVICE void cp_async_wait_all() {
  asm volatile("cp.async.wait_all;" : : : "memory");
}

OARLOCK_DEVICE void ldmatrix(uint32_t (&words)[4], const void* line) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(line))
               : "memory");
}
OARLOCK_DEVICE void ldmatrix_trans(uint32_t (&words)[4], const void* line) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(line))
               : "memory");
}

#define OARLOCK_MMA(form, sum)                                   \
  asm volatile("mma.sync.aligned." form                          \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
               "{%0, %1, %2, %3};"                               \
               : sum(c[0]), sum(c[1]), sum(c[2]), sum(c[3])      \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

OARLOCK_DEVICE void mma(float* c, const uint32_t* a, const uint32_t* b, Float16) {
  OARLOCK_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
}
OARLOCK_DEVICE void mma(float* c, const uint32_t* a, const uint32_t* b, BFloat16) {
  OARLOCK_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
}
OARLOCK_DEVICE void mma(int32_t* c, const uint32_t* a, const uint32_t* b, int8_t) {
  OARLOCK_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
}

}  // namespace ptx
#endif

inline constexpr unsigned kAllLanes = 0xffffffff;

OARLOCK_DEVICE uint32_t shuffle_word(uint32_t word, int lane) {
  return __shfl_sync(kAllLanes, word, lane);
}
OARLOCK_DEVICE uint32_t shuffle_word_xor(uint32_t word, int lanes) {
  return __shfl_xor_sync(kAllLanes, word, lanes);
}
OARLOCK_DEVICE uint64_t ballot(bool flag) {
  return __ballot_sync(kAllLanes, flag ? 1 : 0);
}
OARLOCK_DEVICE void sync_warp() {
  __syncwarp();
}

OARLOCK_DEVICE float widen(Float16 value) {
  return ptx::cvt_f32_f16(value.bits);
}
OARLOCK_DEVICE float quick_exp2(float power) {
  return ptx::ex2(power);
}
OARLOCK_DEVICE float quick_inverse(float value) {
  return ptx::rcp(value);
}
OARLOCK_DEVICE int32_t dot4(uint32_t a, uint32_t b, int32_t sum) {
  return __dp4a(static_cast<int32_t>(a), static_cast<int32_t>(b), sum);
}

#if defined(OARLOCK_MATRIX_UNIT)
OARLOCK_DEVICE uint32_t narrow_pair(float low, float high, Float16) {
  return ptx::cvt_f16x2_f32(high, low);
}
OARLOCK_DEVICE uint32_t narrow_pair(float low, float high, BFloat16) {
  return ptx::cvt_bf16x2_f32(high, low);
}
OARLOCK_DEVICE void start_copy(void* to, const void* from, bool is_there) {
  ptx::cp_async(to, from, is_there ? 16 : 0);
}
OARLOCK_DEVICE void finish_copies() {
  ptx::cp_async_wait_all();
}
#else
OARLOCK_DEVICE uint32_t narrow_pair(float low, float high, Float16) {
  return ptx::cvt_f16_f32(low) | uint32_t{ptx::cvt_f16_f32(high)} << 16;
}
#endif

namespace matrix {

inline constexpr int kItems = 8;
inline constexpr int kRowMateStep = 1;
inline constexpr int kRowsPerLane = 2;

OARLOCK_DEVICE constexpr int own_row_of(int item) {
  return item / 2 % 2;
}
OARLOCK_DEVICE int row_of(int item) {
  return static_cast<int>(threadIdx.x % 32 / 4) + own_row_of(item) * 8;
}
OARLOCK_DEVICE int column_of(int item) {
  return static_cast<int>(threadIdx.x % 4 * 2) + item % 2 + item / 4 * 8;
}

struct Operand {
  uint32_t words[4];
};

OARLOCK_DEVICE Operand load_left(const void* tile, int stride) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  Operand operand;
  ptx::ldmatrix(operand.words, static_cast<const char*>(tile) + (lane % 16 * stride + (lane & 16)));
  return operand;
}
OARLOCK_DEVICE Operand load_right(const void* tile, int stride) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  const int place = (lane % 8 + lane / 16 * 8) * stride + (lane & 8) * 2;
  Operand operand;
  ptx::ldmatrix(operand.words, static_cast<const char*>(tile) + place);
  return operand;
}
OARLOCK_DEVICE Operand load_right_transposed(const void* tile, int stride) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  Operand operand;
  ptx::ldmatrix_trans(operand.words,
                      static_cast<const char*>(tile) + (lane % 16 * stride + (lane & 16)));
  return operand;
}

template <class Sum, class T>
OARLOCK_DEVICE void multiply_add(Sum (&sums)[kItems], Operand left, Operand right, T type) {
  ptx::mma(sums, left.words, right.words, type);
  ptx::mma(sums + 4, left.words, right.words + 2, type);
}

}  // namespace matrix

#endif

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
