// The register tile, and each mode's arithmetic within it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#include "backends/cpu/linear/micro_kernels.h"
#include "backends/cpu/simd_half.h"
#include "backends/cpu/simd_integers.h"
#include "core/weight/storage.h"

OARLOCK_BEGIN_TARGET

/// What an arithmetic has unless it says otherwise.
struct Arithmetic {
  static constexpr int kLines = kBlockLines;
  static constexpr int kParts = 1;
  static constexpr int kRows = kMaxTileRows;
  static constexpr bool kCanResume = false;
  static constexpr Form kForm = Form::kDoubles;
  static constexpr Totals kTotals = Totals::kReal;
  /// How many words of x go with a line of w.
  static constexpr int kWordsOfLine = 1;
  /// Whether a step is a product and then an addition, and not one instruction.
  static constexpr bool kAddsApart = false;
};

template <class Storage, class T = SumOf<Storage>>
struct FloatArithmetic : Arithmetic {
  using X = T;
  using W = Storage;
  using Sum = T;
  using Total = T;
  static constexpr bool kCanResume = true;

  static OARLOCK_INLINE Vec<T> read(const Storage* w, int /*word*/) { return load(w); }
  static OARLOCK_INLINE Vec<T> step(Vec<T> sums, Vec<T> x, Vec<T> w) {
    return multiply_add(x, w, sums);
  }
  static OARLOCK_INLINE void flush(const Vec<T>* sums, T* const* totals, bool is_first, bool) {
    store(*totals, is_first ? *sums : load(*totals) + *sums);
  }
};

/// The bfloat16 mode on a CPU with no instruction for it, which widens each half of a word in turn.
struct WidenedPairArithmetic : FloatArithmetic<float> {
  using W = int32_t;
  static constexpr int kWordsOfLine = 2;
  static constexpr bool kCanResume = false;
  static constexpr Form kForm = Form::kWidePairs;

  static OARLOCK_INLINE Floats read(const int32_t* w, int word) {
    const auto pairs = FloatBits(load(w));
    return Floats(word == 0 ? pairs << 16 : pairs & 0xffff0000);
  }
#if defined(OARLOCK_TARGET_AVX2) && !defined(__clang__)
  // GCC 12 would move the sums between its 16 registers, and spill some.
  static OARLOCK_INLINE Floats step(Floats sums, Floats x, Floats w) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(x), "v"(w));
    return sums;
  }
#endif
};

/// int8 and int16. A block's sum fits in 32 bits, and the total in a double's 53.
template <Compute kMode>
struct NarrowArithmetic : Arithmetic {
  using X = int32_t;
  using W = int32_t;
  using Sum = int32_t;
  using Total = double;
  static constexpr int kLines = kMode == Compute::kInt16 ? kInt16Block / 2 : kBlockLines;
  static constexpr Form kByteForm = kByteOffset != 0 ? Form::kOffsetBytes : Form::kBytes;
  static constexpr Form kForm = kMode == Compute::kInt16 ? Form::kShorts : kByteForm;
  static constexpr bool kAddsApart = !kDotsAccumulate;
  // Emulating the int8 product takes some of the registers.
  static constexpr int kRows = kMode == Compute::kInt8 && kAddsApart ? 4 : kMaxTileRows;

  static OARLOCK_INLINE Ints read(const int32_t* w, int /*word*/) { return load(w); }
  static OARLOCK_INLINE Ints step(Ints sums, Ints x, Ints w) {
    return kMode == Compute::kInt16 ? dot_pairs(sums, x, w) : dot_quads(sums, x, w);
  }
  static OARLOCK_INLINE void flush(const Ints* sums, double* const* totals, bool is_first, bool) {
    int32_t lanes[kLanes<int32_t>];
    store(lanes, *sums);
    OARLOCK_UNROLL
    for (int lane = 0; lane < kLanes<int32_t>; lane += kLanes<double>) {
      const Doubles sum = load_as_doubles(lanes + lane);
      store(*totals + lane, is_first ? sum : load(*totals + lane) + sum);
    }
  }
};

struct Int32Arithmetic : FloatArithmetic<double> {
  using W = int32_t;
  static constexpr bool kCanResume = false;

  static OARLOCK_INLINE Doubles read(const int32_t* w, int /*word*/) { return load_as_doubles(w); }
};

/// Either part of x has 15 bits and w has 30, so a block of 2^8 products is exact in a double. The
/// total is kept as a multiple of 2^40 and a rest, which are exact too, and added only at the end.
struct Int32LlArithmetic : Int32Arithmetic {
  static constexpr int kParts = 2;
  static constexpr Form kForm = Form::kSplitDoubles;
  static constexpr int kRows = kMaxTileRows / kParts;

  static OARLOCK_INLINE void flush(const Doubles* sums, double* const* totals, bool is_first,
                                   bool is_last) {
    constexpr double kRounder = 0x1.8p92;
    Doubles large = is_first ? Doubles{} : load(totals[0]);
    Doubles small{};
    const Doubles terms[] = {sums[0], sums[1], is_first ? Doubles{} : load(totals[1])};
    for (const Doubles sum : terms) {
      const Doubles multiple = (sum + kRounder) - kRounder;
      large += multiple;
      small += sum - multiple;
    }
    store(totals[0], is_last ? large + small : large);
    store(totals[1], small);
  }
};

/// A word of narrow values was not written as an X.
template <class X>
OARLOCK_INLINE X read_word(const X* from) {
  X word;
  std::memcpy(&word, from, sizeof word);
  return word;
}

template <class A>
inline constexpr int kPanelVectorsOf = kLineBytes /
                                       sizeof(SumOf<typename A::W>) / kLanes<typename A::X>;

/// Adds x times each of `weights` to one plane of `sums`.
template <class A, class V, class Sums, int kVectors, int kPlanes>
OARLOCK_INLINE void add_products(V x, const V* weights, Sums (&sums)[kVectors][kPlanes],
                                 int plane) {
  if constexpr (A::kAddsApart && kVectors > 1) {
    // Two products and then two additions: Zen 3 runs this order 4% faster than taking turns.
    OARLOCK_UNROLL
    for (int vector = 0; vector < kVectors; vector += 2) {
      const V first = in_order(A::step(V{}, x, weights[vector]));
      const V second = in_order(A::step(V{}, x, weights[vector + 1]));
      sums[vector][plane] = add_in_place(sums[vector][plane], first);
      sums[vector + 1][plane] = add_in_place(sums[vector + 1][plane], second);
    }
  } else {
    OARLOCK_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      sums[vector][plane] = A::step(sums[vector][plane], x, weights[vector]);
    }
  }
}

/// kVectors vectors of columns, starting at vector number `first` of the tile.
template <int kRows, int kVectors, class A>
OARLOCK_INLINE void multiply_strip(A /*unused*/, const Tile& tile, int64_t first) {
  using X = typename A::X;
  using W = typename A::W;
  using Sums = Vec<typename A::Sum>;
  using Total = typename A::Total;
  constexpr int kPerPanel = kPanelVectorsOf<A>;
  constexpr int kPlanes = kRows * A::kParts;
  // The widest tiles read w from the second cache, so they prefetch into the first.
  constexpr int kLocality = kVectorBytes == 64 && kRows >= 5 ? 3 : 2;
  const int64_t panel_stride = tile.panel_stride;
  const int64_t line_stride = tile.line_stride;
  const int64_t ahead_step = tile.ahead_step;
  const std::byte* w =
      tile.w + first / kPerPanel * panel_stride + first % kPerPanel * kLanes<X> * sizeof(W);
  const std::byte* ahead = tile.ahead + first / kPerPanel * panel_stride;
  const auto total_at = [totals = tile.totals, stride = tile.totals_stride, first](int plane,
                                                                                   int vector) {
    return reinterpret_cast<Total*>(totals + plane * stride) + (first + vector) * kLanes<X>;
  };

  const X* x[kPlanes];
  Sums sums[kVectors][kPlanes];
  OARLOCK_UNROLL
  for (int plane = 0; plane < kPlanes; ++plane) {
    x[plane] = reinterpret_cast<const X*>(tile.x + plane * tile.x_stride);
    OARLOCK_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      sums[vector][plane] = Sums{};
    }
  }
  const bool resumes = A::kCanResume && tile.resumes;
  if constexpr (A::kCanResume) {
    if (resumes && !tile.is_first) {
      OARLOCK_UNROLL
      for (int plane = 0; plane < kPlanes; ++plane) {
        OARLOCK_UNROLL
        for (int vector = 0; vector < kVectors; ++vector) {
          sums[vector][plane] = load(total_at(plane, vector));
        }
      }
    }
  }

  OARLOCK_PRAGMA(GCC unroll 2)
  for (int64_t line = 0, lines = tile.lines; line < lines; ++line) {
    OARLOCK_UNROLL
    for (int word = 0; word < A::kWordsOfLine; ++word) {
      Vec<X> weights[kVectors];
      OARLOCK_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        const int64_t panel = vector / kPerPanel * panel_stride;
        if (word == 0 && vector % kPerPanel == 0) __builtin_prefetch(ahead + panel, 0, kLocality);
        weights[vector] =
            A::read(reinterpret_cast<const W*>(w + panel) + vector % kPerPanel * kLanes<X>, word);
      }
      OARLOCK_UNROLL
      for (int plane = 0; plane < kPlanes; ++plane) {
        add_products<A>(splat(read_word(x[plane] + line * A::kWordsOfLine + word)), weights, sums,
                        plane);
      }
      // Or the compiler keeps the line in registers for the next word, and spills the sums.
      if constexpr (A::kWordsOfLine > 1) asm volatile("" : "+r"(w));
    }
    w += line_stride;
    ahead += ahead_step;
  }

  // Otherwise GCC keeps a second copy of each sum through the loop, in the type that reads it next.
  OARLOCK_UNROLL
  for (int vector = 0; vector < kVectors; ++vector) {
    OARLOCK_UNROLL
    for (Sums& sum : sums[vector]) {
      sum = in_order(sum);
    }
  }
  const auto flush = [&](bool is_first) __attribute__((always_inline)) {
    OARLOCK_UNROLL
    for (int plane = 0; plane < kPlanes; plane += A::kParts) {
      OARLOCK_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        Total* const totals[] = {total_at(plane, vector), total_at(plane + A::kParts - 1, vector)};
        A::flush(&sums[vector][plane], totals, is_first, tile.is_last);
      }
    }
  };
  tile.is_first || resumes ? flush(true) : flush(false);
}

/// As many vectors as leave registers for the operands.
template <class A>
constexpr int strip_vectors(int rows) {
  return kRegisters >= 32 || rows * A::kParts <= A::kRows * A::kParts / 3 ? 4 : 2;
}

template <class A, int kRows>
OARLOCK_NOINLINE void multiply_tile(const Tile& tile) {
  constexpr int kWide = strip_vectors<A>(kRows);
  const int64_t vectors = tile.panels * kPanelVectorsOf<A>;
  int64_t first = 0;
  for (; first + kWide <= vectors; first += kWide) {
    multiply_strip<kRows, kWide>(A(), tile, first);
  }
  if constexpr (kWide > kPanelVectorsOf<A>) {
    for (; first < vectors; first += kPanelVectorsOf<A>) {
      multiply_strip<kRows, kPanelVectorsOf<A>>(A(), tile, first);
    }
  }
}

template <class A, int... kFewer>
Multiplier multiplier(std::integer_sequence<int, kFewer...>) {
  return {.by_rows = {multiply_tile<A, kFewer + 1>...},
          .rows = A::kRows,
          .panels = std::max(strip_vectors<A>(A::kRows) / kPanelVectorsOf<A>, 1),
          .block_lines = A::kLines,
          .x_word_bytes = A::kWordsOfLine * sizeof(typename A::X),
          .parts = A::kParts,
          .form = A::kForm,
          .totals = A::kTotals};
}

template <class A>
Multiplier multiplier() {
  return multiplier<A>(std::make_integer_sequence<int, A::kRows>());
}

OARLOCK_END_TARGET
