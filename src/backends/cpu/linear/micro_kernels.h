// All that the linear layer's driver asks of an instruction set.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <type_traits>

#include "core/rows.h"
#include "core/weight/storage.h"
#include "oarlock/linear.h"

namespace oarlock::cpu {

// A block of a panel is 16 KiB, which stays in the first cache beside a tile's rows of x.
inline constexpr int kBlockLines = 256;

// How far a tile looks ahead for lines that are in the second cache already.
inline constexpr int64_t kNearLines = 4;

inline constexpr int kMaxTileRows = 6;
inline constexpr int kMaxMatrixTileRows = 32;
inline constexpr int kMaxTransposedRows = 2;

/// A few rows of x times a few panels of w, over one block of K.
struct Tile {
  const std::byte* x;
  int64_t x_stride;  ///< All strides are in bytes.
  const std::byte* w;
  int64_t line_stride;
  int64_t panel_stride;
  int64_t panels;
  int64_t lines;
  /// The sums of the blocks so far: see Totals.
  std::byte* totals;
  int64_t totals_stride;
  bool is_first;
  bool is_last;
  /// In the float mode: carry on from the totals, where a tile would else add its own sums to them.
  bool resumes;
  /// What to prefetch for each panel, and how far that moves with each line.
  const std::byte* ahead;
  int64_t ahead_step;
};

/// How rounded values are written.
enum class Form {
  kBytes,
  kOffsetBytes,  ///< unsigned, with 128 added
  kShorts,
  kInts,
  kDoubles,
  kSplitDoubles,  ///< the multiples of 2^15 in one row, and the rest in the next
  kPairs,         ///< bfloat16, with zeros up to the end of a cache line
  kWidePairs,     ///< the same as floats, with a zero to make the number even
  kRowBlocks,
  kColumnBlocks,
};

/// A block of a row of x, in int8_blocks.
struct RowBlock {
  std::array<int32_t, kValueWordsOfBlock> words;
  float scale;
  /// What makes up for an offset of 128 in w.
  int32_t correction;
};

/// The type of a tile's totals.
enum class Totals {
  kReal,  ///< double in an integer mode, and otherwise the type of the sums
  kInt32,
  kFloat32,
};

/// The products of one arithmetic.
struct Multiplier {
  void multiply(const Tile& tile, int64_t tile_rows) const {
    by_rows[row_step == 1 ? tile_rows - 1 : (tile_rows - 1) / row_step](tile);
  }

  /// For each multiple of `row_step`, up to `rows`. x and the totals are padded to one.
  std::array<void (*)(const Tile&), kMaxTileRows> by_rows;
  int rows;
  int row_step = 1;
  /// How many panels fill the registers beside that many rows.
  int panels;
  /// The lines of a block. In the float mode this is part of the result's bits.
  int block_lines;
  /// The bytes of a row of x that go with one line.
  int x_word_bytes;
  /// How many rows of x, and of totals, stand for one.
  int parts;
  /// How it wants x, in any mode but float.
  Form form;
  Totals totals = Totals::kReal;
  /// If not null, it adds to a rounded row of x what else the tiles must know about it.
  void (*add_notes)(std::byte* row, int64_t lines) = nullptr;
  /// If not null, a thread calls these before its tiles and after them.
  void (*claim)() = nullptr;
  void (*release)() = nullptr;
};

/// Totals on their way to y. What has a value for each column is padded to whole panels.
template <class T>
struct Finish {
  const std::byte* totals;
  int64_t totals_stride;
  Totals totals_type;
  int64_t rows;
  int64_t columns;
  double alpha;
  /// Whether alpha and the columns' scales can be multiplied out plainly.
  bool is_moderate;
  /// All 1 unless the mode is an integer one.
  const double* row_scales;
  /// Null unless the mode is an integer one.
  const double* column_scales;
  /// Each column's sum, where x was offset. Otherwise null.
  const double* column_sums;
  /// Doubles in an integer mode, and otherwise of type T. Null if there is none.
  const void* bias;
  Activation activation;
  /// Where each row's first column goes, which may be where its totals start.
  T* const* y;
};

/// Some rows and columns of a strided matrix.
struct Patch {
  /// The rows must be even, unless it takes only one.
  static Patch of(const Rows& matrix, int64_t row, int64_t rows, int64_t column, int64_t columns) {
    return {matrix.at(row, column), matrix.dtype, rows, columns, matrix.stride, matrix.step};
  }

  const std::byte* data;
  DType dtype;
  int64_t rows;
  int64_t columns;
  int64_t stride;
  int64_t step;
};

/// The kernels that read or write one stored type. All else that they touch has its type of sums.
struct StorageKernels {
  /// For a w of this type.
  Multiplier multiply;
  /// For 1 to kMaxTransposedRows rows, times a panel whose columns are contiguous.
  std::array<void (*)(const Tile&), kMaxTransposedRows> multiply_transposed;
  /// Copies a patch into rows that are `stride` apart.
  void (*gather)(const Patch& from, void* to, int64_t stride);
  /// Copies sums into this type.
  void (*put)(const void* sums, int64_t count, std::byte* to);
};

template <class T>
struct FloatKernels : StorageKernels {
  /// Rounds a row, pads it to a whole word, and returns its scale.
  double (*quantize)(const T* row, int64_t count, Form form, std::byte* to, int64_t stride);
  void (*finish)(const Finish<T>&);
  /// Replaces each z by grad times the activation's slope there.
  void (*differentiate)(Activation activation, const T* grad, T* z, int64_t count);
};

struct MicroKernels {
  FloatKernels<float> floats;
  FloatKernels<double> doubles;
  StorageKernels float16s;
  StorageKernels bfloat16s;
  Multiplier int8;
  Multiplier int16;
  Multiplier int32;
  Multiplier int32_ll;
  Multiplier bfloat16;
  Multiplier int8_blocks;
  /// For enough rows, on a CPU that has a matrix unit.
  std::optional<Multiplier> int8_matrices;

  template <class T>
  [[nodiscard]] const FloatKernels<T>& of() const {
    if constexpr (std::is_same_v<T, float>) {
      return floats;
    } else {
      return doubles;
    }
  }

  [[nodiscard]] const StorageKernels& stored_as(DType dtype) const {
    if (dtype == kFloat32) return floats;
    if (dtype == kFloat64) return doubles;
    return dtype == kFloat16 ? float16s : bfloat16s;
  }

  void gather(const Patch& from, void* to, int64_t stride) const {
    stored_as(from.dtype).gather(from, to, stride);
  }
};

}  // namespace oarlock::cpu
