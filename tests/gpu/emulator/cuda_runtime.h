// Stands in for CUDA's header, on a chip like an A100 or an H100. The fragments' layouts are those
// of the PTX manual, and know nothing of how vendor.h uses them.
#pragma once

#define EMULATED(name) cuda##name

#include <array>
#include <memory>
#include <numeric>
#include <tuple>

#include "oarlock/half.h"
#include "runtime.h"
#include "tensor_core.h"
#include "warpgroup_ptx.h"

inline constexpr auto cudaErrorMemoryAllocation = emulator::kOutOfMemory;
inline constexpr auto cudaDevAttrMultiProcessorCount = emulator::kProcessorCount;
inline constexpr auto cudaDevAttrMemoryPoolsSupported = emulator::kHasPools;
inline constexpr auto cudaDevAttrWarpSize = emulator::kLaneCount;
inline constexpr auto cudaDevAttrMaxGridDimX = emulator::kBlockLimit;
inline constexpr auto cudaDevAttrMaxSharedMemoryPerBlockOptin = emulator::kSharedLimit;
inline constexpr int cudaFuncAttributeMaxDynamicSharedMemorySize = 8;

inline constexpr int cudaUserObjectNoDestructorSync = 1;
inline constexpr int cudaGraphUserObjectMove = 1;

using cudaGraph_t = struct EmulatedGraph*;
using cudaUserObject_t = std::function<void()>*;

inline cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, int* status, void* /*id*/,
                                            cudaGraph_t* /*graph*/) {
  return cudaStreamIsCapturing(stream, status);
}
inline cudaError_t cudaUserObjectCreate(cudaUserObject_t* made, void* object, void (*let_go)(void*),
                                        int /*references*/, int /*flags*/) {
  *made = new std::function<void()>([=] { let_go(object); });
  return emulator::kSuccess;
}
inline cudaError_t cudaGraphRetainUserObject(cudaGraph_t /*graph*/, cudaUserObject_t object,
                                             int /*references*/, int /*flags*/) {
  emulator::graph_objects.push_back(*std::unique_ptr<std::function<void()>>(object));
  return emulator::kSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* /*kernel*/, int /*attribute*/, int bytes) {
  return bytes <= emulator::kSharedBytes ? emulator::kSuccess : emulator::kInvalidValue;
}

template <class... Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters...), dim3 blocks, dim3 threads,
                             void** addresses, size_t shared, cudaStream_t stream) {
  static_assert(sizeof(std::tuple<Parameters...>) <= 4096, "a kernel's arguments are too large");
  const auto run = [&]<size_t... kPlaces>(std::index_sequence<kPlaces...>) {
    kernel(*static_cast<Parameters*>(addresses[kPlaces])...);
  };
  return emulator::launch(blocks.x, threads.x, shared, stream,
                          [&] { run(std::index_sequence_for<Parameters...>()); });
}

// NOLINTBEGIN(bugprone-reserved-identifier): these are the vendor's names.
inline uint32_t __shfl_sync(unsigned /*lanes*/, uint32_t word, int lane) {
  return emulator::shuffle(word, lane);
}
inline uint32_t __shfl_xor_sync(unsigned /*lanes*/, uint32_t word, int bits) {
  return emulator::shuffle(word, emulator::lane() ^ bits);
}
inline uint32_t __ballot_sync(unsigned /*lanes*/, int flag) {
  return static_cast<uint32_t>(emulator::ballot(flag != 0));
}
inline void __syncwarp() {
  emulator::meet_warp("a warp's barrier", 0);
}
inline int32_t __dp4a(int32_t a, int32_t b, int32_t sum) {
  return emulator::dot4(a, b, sum);
}
// NOLINTEND(bugprone-reserved-identifier)

namespace oarlock::gpu::ptx {

inline float cvt_f32_f16(uint16_t bits) {
  return std::bit_cast<Float16>(bits);
}
inline uint32_t cvt_f16x2_f32(float high, float low) {
  return uint32_t{Float16(high).bits} << 16 | Float16(low).bits;
}
inline uint32_t cvt_bf16x2_f32(float high, float low) {
  return uint32_t{BFloat16(high).bits} << 16 | BFloat16(low).bits;
}
inline float ex2(float power) {
  return power < -126 ? 0 : std::exp2(power);
}
inline float rcp(float value) {
  return 1 / value;
}
/// With about the error that is allowed.
inline float tanh_approx(float value) {
  return std::tanh(value) * (1 - 0x1p-12F);
}

inline void cp_async(void* to, const void* from, int bytes) {
  emulator::copy_later(to, from, bytes);
}
inline void cp_async_wait_all() {
  emulator::land(emulator::take_copies());
}

/// Lanes 8m to 8m + 7 name the rows of matrix m. Each lane gets two neighbours of one row, or, if
/// it is transposed, of one column.
inline void load_matrices(uint32_t (&words)[4], const void* line, bool is_transposed) {
  if (reinterpret_cast<uintptr_t>(line) % 16 != 0) emulator::trap("misaligned address");
  using Row = std::array<uint16_t, 8>;
  const emulator::Post* rows =
      emulator::meet_whole_warp("ldmatrix", *static_cast<const Row*>(line));
  const int group = emulator::lane() / 4;
  const int pair = emulator::lane() % 4 * 2;
  for (uint32_t& word : words) {
    const auto at = [&](int other) -> uint32_t {
      return is_transposed ? rows[other].as<Row>()[group] : rows[group].as<Row>()[other];
    };
    word = at(pair) | at(pair + 1) << 16;
    rows += 8;
  }
}
inline void ldmatrix(uint32_t (&words)[4], const void* line) {
  load_matrices(words, line, false);
}
inline void ldmatrix_trans(uint32_t (&words)[4], const void* line) {
  load_matrices(words, line, true);
}

/// m16n8k16 for 16-bit floats, and m16n8k32 for bytes. Lane 4g + t holds rows g and g + 8 of A and
/// of C, and column g of B. Along k, it has word t of each half.
template <class Sum, class T>
void mma(Sum* c, const uint32_t* a, const uint32_t* b, T /*type*/) {
  constexpr int kPerWord = 4 / sizeof(T);
  constexpr int kDepth = 8 * kPerWord;
  const auto own = emulator::widened<T>(std::array{a[0], a[1], a[2], a[3], b[0], b[1]});
  const emulator::Post* posts = emulator::meet_whole_warp("mma", own);
  for (int item = 0; item < 4; ++item) {
    const int column = emulator::lane() % 4 * 2 + item % 2;
    std::array<typename decltype(own)::value_type, kDepth> row{};
    auto line = row;
    for (int k = 0; k < kDepth; ++k) {
      const int half = k / (kDepth / 2);
      const int t = k / kPerWord % 4;
      const int left = (half * 2 + item / 2) * kPerWord + k % kPerWord;
      const int right = (4 + half) * kPerWord + k % kPerWord;
      row[k] = posts[emulator::lane() / 4 * 4 + t].as<decltype(own)>()[left];
      line[k] = posts[column * 4 + t].as<decltype(own)>()[right];
    }
    if constexpr (std::is_integral_v<T>) {
      const double sum = std::inner_product(row.begin(), row.end(), line.begin(), 1.0 * c[item]);
      c[item] = emulator::rounded_sum<T>(sum);
    } else {
      ++emulator::state.matrix_instructions;
      c[item] = (emulator::kHasWarpgroups ? emulator::kHopper : emulator::kAmpere)
                    .add_products(c[item], row.data(), line.data(), kDepth,
                                  emulator::least_normal_of(std::is_same_v<T, Float16>));
    }
  }
}

}  // namespace oarlock::gpu::ptx
