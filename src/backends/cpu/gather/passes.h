// Whole passes over lists of entries, on several threads.
#pragma once

#include <functional>

#include "backends/cpu/gather/stretches.h"
#include "core/call.h"
#include "core/numbers.h"

namespace oarlock::cpu::gather {

using sparse::Compressed;

/// Of an array of [rows, width] or [rows, heads, width], whose last dimension is contiguous.
Rows rows_of(const TensorView& view);

/// Copies rows of `bytes` each: to[i] = from[picks[i]], and the reverse.
void pick_rows(const void* from, const int32_t* picks, int64_t count, int64_t bytes, void* to);
void place_rows(const void* from, const int32_t* places, int64_t count, int64_t bytes, void* to);

/// The entries' weights. With one head, they may have any type and step.
struct Weights {
  Strip numbers;
  /// If it is not null, entry i has those of entry order[i].
  const int32_t* order = nullptr;
};

/// Rows whose sums come in pieces. Those after a row's first are held, and added at the end.
class RowSums {
 public:
  RowSums(const Pieces& pieces, const Rows& out, DType dtype);

  [[nodiscard]] Rows place_for(const Piece& piece) const {
    return piece.carry < 0 ? out_.from(piece.row) : rows_of(carried_).from(piece.carry);
  }
  void finish() const;

 private:
  const Pieces& pieces_;
  Rows out_;
  Tensor carried_;
};

/// Sums that every task adds to. Each lot of tasks has its own, and they are added up in order.
class LotSums {
 public:
  LotSums(int64_t lots, int64_t count, DType dtype) : all_(dtype, {lots, count}) {}

  /// That lot's, set to zero.
  [[nodiscard]] std::byte* start(int64_t lot) const;
  /// Once every lot is done. It is the first lot's memory.
  [[nodiscard]] Elements total() const;

 private:
  Tensor all_;
};

/// The passes, in one type.
class Passes {
 public:
  Passes(const Kernels& all, DType dtype) : all(all), kernels(all.of(dtype)), dtype(dtype) {}

  /// The array in this type, with a contiguous last dimension. It is copied if it must be.
  [[nodiscard]] Elements plain(const Elements& array) const;
  /// Likewise, but row-major.
  [[nodiscard]] Elements packed(const Elements& array) const;
  /// The elements in a row of this width, with its padding.
  [[nodiscard]] int64_t padded(int64_t width) const;

  /// Room for an output: its own, if it has this type and is row-major. `deliver` then fills it.
  [[nodiscard]] Elements room_for(Call& call, const char* output) const;
  void deliver(Call& call, const char* output, const Elements& values) const;

  [[nodiscard]] const void* read(const Weights& weights, const Piece& piece, int64_t heads,
                                 Scratch& scratch) const;

  // As TypedKernels' functions of these names.

  void add_up(const Compressed& lines, const Weights& weights, const Rows& x,
              const Rows& out) const;
  void dots(const Compressed& lines, const Rows& own, const Rows& x, double factor, void* scores,
            Write write = Write::kSet) const;
  /// It gives [the lines' length, x's width], whose rows may have gaps.
  [[nodiscard]] Elements scatter(const Compressed& lines, const Weights& weights,
                                 const Rows& x) const;

  /// Runs `work` on pieces that cut no row, with a thread's scratch.
  void for_whole_rows(
      const Compressed& lines, int64_t width,
      const std::function<void(const Piece&, const Stretch&, Scratch&)>& work) const;

  const Kernels& all;
  const TypedKernels& kernels;
  DType dtype;
};

}  // namespace oarlock::cpu::gather
