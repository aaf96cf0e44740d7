// Reading and writing a few dense lines of an array of any storage.
#pragma once

#include <optional>

#include "backends/cpu/elementwise/traversals.h"
#include "base/memory.h"

namespace oarlock::cpu::elementwise {

/// At most kStretch elements, on the last two axes of a walk.
struct Tile {
  [[nodiscard]] int size() const { return lines * columns; }

  int64_t first_line;
  int lines;
  int64_t first_column;
  int columns;
};

/// How an array lies along the axes of a walk.
struct Course {
  Course(const Walked& walked, int rank);

  [[nodiscard]] bool has_rows() const { return picks || array.is_sparse(); }
  /// Whether neighbouring lines lie closer together than neighbouring columns.
  [[nodiscard]] bool is_transposed() const;

  AnyArray array;
  std::optional<sparse::Indices> picks;
  int64_t pick_count = 0;
  /// Of the place among the values or, in CSR, of the column.
  Dims strides;
  /// Of the row that is picked or looked up. It does not change along a line.
  Dims row_strides;
};

/// One thread's access to an array. Tiles come and go as lines side by side, in the job's type.
class TileAccess {
 public:
  TileAccess(const Job& job, const Course& course);

  /// Moves to this place on the axes before the last two.
  void go_to_plane(int64_t plane, const Dims& planes);

  Numbers read(const Tile& tile);
  void write(const Tile& tile, Combine combine, Numbers x, Numbers y);

 private:
  static constexpr int64_t kAbsent = std::numeric_limits<int64_t>::min();

  /// Where the tile's part of a line starts among the values.
  int64_t locate(const Tile& tile, int line);
  /// Picked rows lie anywhere, so the processor cannot foresee them.
  void prefetch_pick(int64_t pick, int64_t start, int columns) const;
  /// The whole tile, if one step leads through it.
  std::optional<Strip> as_strip(const Tile& tile);
  [[nodiscard]] Strip strip(int64_t start, int64_t step) const;
  [[nodiscard]] std::byte* staged(int64_t place) const { return &staged_[place * dtype_.bytes()]; }

  void stage_even_lines(const Tile& tile);
  void stage_lines(const Tile& tile);
  void stage_entries(const Tile& tile);

  const ElementwiseKernels& kernels_;
  const Course& course_;
  DType dtype_;
  Strip values_;
  int64_t stored_rows_;
  int64_t stride_;
  int64_t step_;
  int64_t row_step_;
  int64_t plane_start_ = 0;
  int64_t plane_row_ = 0;
  /// The last row that was looked up, and where among the stored ones that ended.
  sparse::Cut looked_up_;
  /// The start and the size of a repeated line that is staged already.
  std::array<int64_t, 2> staged_repeats_{};
  Buffer<std::byte> staged_;
  Buffer<int64_t> spare_;
};

}  // namespace oarlock::cpu::elementwise
