// Hopper's warpgroups: four warps that multiply matrices in the background, from shared memory.
// Only code for sm_90a may call any of this.
#pragma once

#include <cstdint>

#include "backends/gpu/packs.h"
#include "backends/gpu/threads.h"

namespace oarlock::gpu {

// Single instructions. The emulator has its own of each.
#if !defined(OARLOCK_GPU_EMULATED)
namespace ptx {

OARLOCK_DEVICE void mbarrier_init(uint64_t* barrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
               :
               : "r"(shared_address(barrier)), "r"(count)
               : "memory");
}
OARLOCK_DEVICE void mbarrier_arrive(uint64_t* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];"
               :
               : "r"(shared_address(barrier))
               : "memory");
}
OARLOCK_DEVICE void cp_async_mbarrier_arrive_noinc(uint64_t* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
               :
               : "r"(shared_address(barrier))
               : "memory");
}
/// Until the phase of that parity is over.
OARLOCK_DEVICE void mbarrier_wait(uint64_t* barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred is_over; again:"
      "  mbarrier.try_wait.parity.shared::cta.b64 is_over, [%0], %1;"
      "  @!is_over bra again; }"
      :
      : "r"(shared_address(barrier)), "r"(parity)
      : "memory");
}
OARLOCK_DEVICE void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" : : : "memory");
}

template <int kCount>
OARLOCK_DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(kCount));
}
template <int kCount>
OARLOCK_DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(kCount));
}

OARLOCK_DEVICE void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" : : : "memory");
}
OARLOCK_DEVICE void wgmma_commit_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory");
}
template <int kLeft>
OARLOCK_DEVICE void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(kLeft) : "memory");
}
/// No instruction. The compiler moves no use of the register past it.
OARLOCK_DEVICE void pin(float& value) {
  asm volatile("" : "+f"(value) : : "memory");
}

#define OARLOCK_SUMS_8(at)                                                                        \
  "+f"(d[at][0]), "+f"(d[at][1]), "+f"(d[at][2]), "+f"(d[at][3]), "+f"(d[at][4]), "+f"(d[at][5]), \
      "+f"(d[at][6]), "+f"(d[at][7])
#define OARLOCK_SUMS_N32 OARLOCK_SUMS_8(0), OARLOCK_SUMS_8(1)
#define OARLOCK_SUMS_N64 OARLOCK_SUMS_N32, OARLOCK_SUMS_8(2), OARLOCK_SUMS_8(3)
#define OARLOCK_SUMS_N128 \
  OARLOCK_SUMS_N64, OARLOCK_SUMS_8(4), OARLOCK_SUMS_8(5), OARLOCK_SUMS_8(6), OARLOCK_SUMS_8(7)
#define OARLOCK_NAMES_N32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define OARLOCK_NAMES_N64 \
  OARLOCK_NAMES_N32       \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define OARLOCK_NAMES_N128                                                                     \
  OARLOCK_NAMES_N64                                                                            \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49" \
  ", %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define OARLOCK_WGMMA_AS(type, n, rest, ...)                                   \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type \
               " {" OARLOCK_NAMES_N##n "}, " rest ";"                          \
               : OARLOCK_SUMS_N##n                                             \
               : __VA_ARGS__)
#define OARLOCK_WGMMA(n, ...)                   \
  if constexpr (kColumns == (n)) {              \
    if constexpr (std::is_same_v<T, Float16>) { \
      OARLOCK_WGMMA_AS("f16", n, __VA_ARGS__);  \
    } else {                                    \
      OARLOCK_WGMMA_AS("bf16", n, __VA_ARGS__); \
    }                                           \
  }

/// d = a times b's transpose, plus d if kAdds. Both are descriptors.
template <class T, int kColumns, bool kAdds>
OARLOCK_DEVICE void wgmma(float (*d)[8], uint64_t a, uint64_t b) {
  constexpr int kFlag = kAdds ? 1 : 0;
  OARLOCK_WGMMA(32, "%16, %17, %18, 1, 1, 0, 0", "l"(a), "l"(b), "n"(kFlag))
  OARLOCK_WGMMA(64, "%32, %33, %34, 1, 1, 0, 0", "l"(a), "l"(b), "n"(kFlag))
  OARLOCK_WGMMA(128, "%64, %65, %66, 1, 1, 0, 0", "l"(a), "l"(b), "n"(kFlag))
}

/// d += a times b, where a is in registers.
template <class T, int kColumns>
OARLOCK_DEVICE void wgmma_trans(float (*d)[8], const uint32_t* a, uint64_t b) {
  OARLOCK_WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]),
                "r"(a[3]), "l"(b))
  OARLOCK_WGMMA(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]),
                "r"(a[3]), "l"(b))
}

}  // namespace ptx
#endif

namespace warpgroup {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * kWarp;
/// Of a product.
inline constexpr int kRows = 64;

/// kLines vectors of 16-bit floats, laid out for the matrix unit. They are cut into slabs of 64
/// values, and each line's packs within a slab are permuted, to spread them over the banks.
template <class T, int kLines, int kWidth>
struct alignas(1024) Tile {
  static constexpr int kSlabPacks = 8;
  static constexpr int kSlabWidth = kSlabPacks * Pack<T>::kCount;

  OARLOCK_DEVICE Pack<T>& at(int line, int pack) {
    return slabs[pack / kSlabPacks][line][(pack ^ line) % kSlabPacks];
  }

  /// How far a descriptor moves, to a multiple of 8 lines and of 16 values.
  OARLOCK_DEVICE static constexpr int offset(int line, int value) {
    return (value / kSlabWidth * kLines + line) * kSlabPacks + value % kSlabWidth / Pack<T>::kCount;
  }

  /// The low half of one. Its fields count packs.
  [[nodiscard]] OARLOCK_DEVICE uint32_t descriptor(int line = 0, int value = 0) const {
    return ptx::shared_address(this) / kPackBytes + offset(line, value) +
           (offset(0, kSlabWidth) << 16);
  }

  Pack<T> slabs[kWidth / kSlabWidth][kLines][kSlabPacks];
};

/// With the high half that all tiles have: 64 packs from a line to the eighth, and the permutation.
OARLOCK_DEVICE uint64_t whole(uint32_t descriptor) {
  return bits_as<uint64_t>(Pack<uint32_t, 2>{{descriptor, 64 | 1 << 30}});
}

/// The compiler cannot see a product at work. So its sums go through this before it is started, and
/// after it is waited for.
template <int kTiles>
OARLOCK_DEVICE void pin(float (&sums)[kTiles][matrix::kItems]) {
  OARLOCK_UNROLL
  for (auto& tile : sums) {
    OARLOCK_UNROLL
    for (float& sum : tile) {
      ptx::pin(sum);
    }
  }
}

/// Starts dots[row][line] = rows[first_row + row] · lines[line]. A warp gets 16 of the rows, spread
/// as the matrix unit's sums are. With kAdds, they are added to what is there.
template <bool kAdds = false, class T, int kAllRows, int kLines, int kWidth>
OARLOCK_DEVICE void start_dots(const Tile<T, kAllRows, kWidth>& rows, int first_row,
                               const Tile<T, kLines, kWidth>& lines,
                               float (&dots)[kLines / 16][matrix::kItems]) {
  const uint32_t left = rows.descriptor(first_row);
  const uint32_t right = lines.descriptor();
  pin(dots);
  ptx::wgmma_fence();
  ptx::wgmma<T, kLines, kAdds>(dots, whole(left), whole(right));
  OARLOCK_UNROLL
  for (int value = 16; value < kWidth; value += 16) {
    ptx::wgmma<T, kLines, true>(dots, whole(left + rows.offset(0, value)),
                                whole(right + lines.offset(0, value)));
  }
  ptx::wgmma_commit_group();
}

/// Starts sums[row] += the sum over lines of weights[row][line] * lines[line], for the values from
/// `first_value` on. A weight is the sum of kTerms numbers.
template <class T, int kLines, int kWidth, int kTerms, int kTiles>
OARLOCK_DEVICE void start_sums(const matrix::Operand (&weights)[kLines / 16][kTerms],
                               const Tile<T, kLines, kWidth>& lines, int first_value,
                               float (&sums)[kTiles][matrix::kItems]) {
  constexpr int kAtOnce = smaller(kTiles * 16, 128);
  const uint32_t right = lines.descriptor(0, first_value);
  pin(sums);
  ptx::wgmma_fence();
  OARLOCK_UNROLL
  for (int line = 0; line < kLines; line += 16) {
    OARLOCK_UNROLL
    for (const matrix::Operand& term : weights[line / 16]) {
      OARLOCK_UNROLL
      for (int value = 0; value < kTiles * 16; value += kAtOnce) {
        ptx::wgmma_trans<T, kAtOnce>(sums + value / 16, term.words,
                                     whole(right + lines.offset(line, value)));
      }
    }
  }
  ptx::wgmma_commit_group();
}

/// Waits for all the products that were started but the last kLeft. Those made these `results`.
template <int kLeft, class... Results>
OARLOCK_DEVICE void finish(Results&... results) {
  ptx::wgmma_wait_group<kLeft>();
  (pin(results), ...);
}

/// A barrier in shared memory, at which a warp may arrive without waiting.
struct Barrier {
  OARLOCK_DEVICE void prepare(int arrivals) { ptx::mbarrier_init(&state, arrivals); }

  /// One arrival for the whole warp.
  OARLOCK_DEVICE void arrive() {
    sync_warp();
    if (lane_index() == 0) ptx::mbarrier_arrive(&state);
  }

  /// Until the arrivals of round number `parity`, modulo 2, are in. Those of round -1 always were.
  OARLOCK_DEVICE void wait(uint32_t parity) { ptx::mbarrier_wait(&state, parity); }

  uint64_t state;
};

/// A place in a ring of kStages, which is gone round again and again.
template <int kStages>
struct Place {
  OARLOCK_DEVICE void advance() {
    if (++stage < kStages) return;
    stage = 0;
    parity ^= 1;
  }

  int stage = 0;
  uint32_t parity = 0;
};

/// The barriers of a ring of buffers that one warpgroup fills, and that others read.
template <int kStages>
struct Ring {
  OARLOCK_DEVICE void prepare(int reading_warps) {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].prepare(kThreads + kWarps);
      empty[stage].prepare(reading_warps);
    }
  }

  OARLOCK_DEVICE void wait_until_empty(Place<kStages> at) { empty[at.stage].wait(at.parity ^ 1); }

  /// It is full once the copies that are under way have landed.
  OARLOCK_DEVICE void mark_full(Place<kStages> at) {
    ptx::cp_async_mbarrier_arrive_noinc(&full[at.stage].state);
    full[at.stage].arrive();
  }

  /// As in CUTLASS and FlashAttention-3, the matrix unit then reads the copies with no fence.
  OARLOCK_DEVICE void wait_until_full(Place<kStages> at) { full[at.stage].wait(at.parity); }

  OARLOCK_DEVICE void mark_empty(Place<kStages> at) { empty[at.stage].arrive(); }

  Barrier full[kStages];
  Barrier empty[kStages];
};

}  // namespace warpgroup
}  // namespace oarlock::gpu
