// Exact int8 sums from AVX2's product of bytes, which adds them in pairs and saturates.
//
// With 128 added to w, a pair can saturate only if its two values of x add up to more than 128 in
// magnitude. That is rare, and is known once x is rounded. So a tile lets it happen, which saves
// one instruction in four, and then mends the lines that have such a pair.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

#include "backends/cpu/linear/products.h"
#include "backends/cpu/simd_bits.h"

OARLOCK_BEGIN_TARGET

using ExactBytes = NarrowArithmetic<Compute::kInt8>;

struct SaturatingBytes : ExactBytes {
  static OARLOCK_INLINE Ints read(const int32_t* w, int /*word*/) { return load(w) ^ ~0x7f7f7f7f; }
  static OARLOCK_INLINE Ints step(Ints sums, Ints x, Ints w) {
    return dot_pairs(sums, splat(0x10001), Ints(saturated_pairs(w, x)));
  }
};

/// What follows the words of a block of a row of x.
struct BlockNotes {
  /// A shorter block has no room for notes, and is multiplied the exact way.
  static constexpr int64_t kLeastLines = 16;
  /// Mending a line costs what this many lines save.
  static constexpr int64_t kLinesForEachMended = 10;
  static constexpr int kBytesWithLine = sizeof(int32_t) + 1;

  static OARLOCK_INLINE const BlockNotes& of(const Tile& tile, int row) {
    return *reinterpret_cast<const BlockNotes*>(tile.x + row * tile.x_stride +
                                                tile.lines * sizeof(int32_t));
  }
  /// The lines that may saturate. They are listed only if they are worth mending.
  [[nodiscard]] const uint8_t* risky_lines() const {
    return reinterpret_cast<const uint8_t*>(this + 1);
  }
  [[nodiscard]] bool is_worth_mending(int64_t lines) const {
    return risky * kLinesForEachMended <= lines;
  }

  /// What makes up for the offset in w.
  int32_t correction;
  int32_t risky;
};

inline void write_notes(int32_t* words, int64_t lines) {
  uint8_t risky_lines[kBlockLines];
  BlockNotes notes{};
  Ints sums{};
  for (int64_t line = 0; line < lines; line += kLanes<int32_t>) {
    const auto lanes = static_cast<int>(std::min<int64_t>(lines - line, kLanes<int32_t>));
    const auto x = Ints(load_first(reinterpret_cast<const float*>(words + line), lanes));
    const Shorts pairs = saturated_pairs(splat(0x01010101), x);
    sums = dot_pairs(sums, splat(0x10001), Ints(pairs));
    const auto is_risky = Ints((pairs > 128) | (pairs < -128));
    for (uint32_t bits = bits_of_mask(is_risky != 0); bits != 0; bits &= bits - 1) {
      risky_lines[notes.risky++] = static_cast<uint8_t>(line + std::countr_zero(bits));
    }
  }
  for (int lane = 0; lane < kLanes<int32_t>; ++lane) {
    notes.correction -= 128 * sums[lane];
  }
  auto* to = new (words + lines) BlockNotes(notes);
  if (notes.is_worth_mending(lines))
    std::copy_n(risky_lines, notes.risky, reinterpret_cast<uint8_t*>(to + 1));
}

/// Moves a row's blocks apart, and writes their notes between them.
inline void add_notes(std::byte* row, int64_t all_lines) {
  for (int64_t first = round_up(all_lines, kBlockLines) - kBlockLines; first >= 0;
       first -= kBlockLines) {
    const int64_t lines = std::min<int64_t>(all_lines - first, kBlockLines);
    auto* words = reinterpret_cast<int32_t*>(row + first * BlockNotes::kBytesWithLine);
    std::memmove(words, row + first * sizeof(int32_t), lines * sizeof(int32_t));
    if (lines >= BlockNotes::kLeastLines) write_notes(words, lines);
  }
}

/// Adds to a row's totals for one panel what saturation took, and takes away what the offset added.
OARLOCK_INLINE void mend(const Tile& tile, int row, int64_t panel) {
  constexpr int kVectors = kPanelVectorsOf<SaturatingBytes>;
  const BlockNotes& notes = BlockNotes::of(tile, row);
  const auto* words = reinterpret_cast<const int32_t*>(tile.x + row * tile.x_stride);
  const std::byte* lines = tile.w + panel * tile.panel_stride;
  Ints sums[kVectors];
  std::fill_n(sums, kVectors, splat(notes.correction));
  for (int place = 0; place < notes.risky; ++place) {
    const int64_t line = notes.risky_lines()[place];
    const Ints x = in_order(splat(read_word(words + line)));
    OARLOCK_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      const std::byte* own = lines + line * kLineBytes + int64_t{vector} * kVectorBytes;
      const Ints w = SaturatingBytes::read(reinterpret_cast<const int32_t*>(own), 0);
      // What was lost fits in 16 bits, so it does not matter that the true sum wraps.
      const auto lost = UnsignedShorts(saturated_pairs(w, x & 0x00ff00ff)) +
                        UnsignedShorts(saturated_pairs(w, x & ~0x00ff00ff)) -
                        UnsignedShorts(saturated_pairs(w, x));
      sums[vector] = dot_pairs(sums[vector], splat(0x10001), Ints(lost));
    }
  }
  OARLOCK_UNROLL
  for (int vector = 0; vector < kVectors; ++vector) {
    double* const totals = reinterpret_cast<double*>(tile.totals + row * tile.totals_stride) +
                           (panel * kVectors + vector) * kLanes<int32_t>;
    SaturatingBytes::flush(&sums[vector], &totals, /*is_first=*/false, tile.is_last);
  }
}

template <int kRows>
void multiply_and_mend(const Tile& tile) {
  bool mends = tile.lines >= BlockNotes::kLeastLines;
  for (int row = 0; mends && row < kRows; ++row) {
    mends = BlockNotes::of(tile, row).is_worth_mending(tile.lines);
  }
  if (!mends) return multiply_tile<ExactBytes, kRows>(tile);
  multiply_tile<SaturatingBytes, kRows>(tile);
  for (int64_t panel = 0; panel < tile.panels; ++panel) {
    for (int row = 0; row < kRows; ++row) {
      mend(tile, row, panel);
    }
  }
}

inline Multiplier mending_multiplier() {
  static_assert(ExactBytes::kRows == 4);
  Multiplier own = multiplier<ExactBytes>();
  own.by_rows = {multiply_and_mend<1>, multiply_and_mend<2>, multiply_and_mend<3>,
                 multiply_and_mend<4>};
  own.x_word_bytes = BlockNotes::kBytesWithLine;
  own.add_notes = add_notes;
  return own;
}

OARLOCK_END_TARGET
