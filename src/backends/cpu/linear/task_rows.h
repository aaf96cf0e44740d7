// A task's rows of x, in the form that its products read.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "backends/cpu/linear/micro_kernels.h"
#include "core/weight/storage.h"
#include "ops/linear/problem.h"

namespace oarlock::cpu {

template <class T>
class TaskRows {
 public:
  /// `reused` says that each row meets enough panels to be worth a copy in a better place.
  TaskRows(const layer::Problem& problem, const MutableRows& y, const MicroKernels& kernels,
           const Multiplier& multiplier, const PanelLayout& layout, int64_t most_rows, bool reused)
      : x_(problem.x),
        y_(y),
        settings_(problem.settings),
        kernels_(kernels),
        parts_(multiplier.parts),
        form_(multiplier.form),
        add_notes_(multiplier.add_notes),
        lines_(layout.lines),
        in_place_(settings_.compute == Compute::kFloat && is_plain() && x_.is_even() &&
                  !(reused && most_rows > multiplier.rows && crowds_caches(x_.stride * kBytes))),
        stride_(in_place_ ? x_.stride * kBytes
                          : skewed_stride(layout.lines * multiplier.x_word_bytes)),
        copies_(in_place_ ? 0 : round_up(most_rows, multiplier.row_step) * parts_,
                in_place_ ? 0 : stride_),
        gathered_(settings_.compute == Compute::kFloat || is_plain()
                      ? 0
                      : std::min(most_rows, kGatherRows),
                  x_.width),
        scales_(most_rows, 1),
        outputs_(most_rows) {}

  /// Costs nothing if these are the rows that it has.
  void choose(int64_t first, int64_t count) {
    if (first == first_) return;
    first_ = first;
    count_ = count;
    for (int64_t row = 0; row < count; ++row) {
      outputs_[row] = y_.at(first + row);
    }
    if (in_place_) return;
    const int64_t together = x_.is_even() ? kGatherRows : 1;
    for (int64_t row = 0; row < count; row += together) {
      prepare(row, Patch::of(x_, first + row, std::min(together, count - row), 0, x_.width));
    }
  }

  [[nodiscard]] int64_t count() const { return count_; }
  [[nodiscard]] const std::byte* data() const { return in_place_ ? x_.at(first_) : copies_.data(); }
  [[nodiscard]] int64_t stride() const { return stride_; }
  [[nodiscard]] const double* scales() const { return scales_.data(); }
  /// Where a row of y starts.
  [[nodiscard]] std::byte* output(int64_t row) const { return outputs_[row]; }

  /// Fetches part of y while its sums are being taken.
  void expect_output(int64_t first, int64_t rows, int64_t column, int64_t columns) const {
    const int64_t bytes = y_.dtype.bytes();
    const int64_t end = std::min(column + columns, y_.width) * bytes;
    for (int64_t row = first; row < first + rows; ++row) {
      for (int64_t at = column * bytes; at < end; at += kCacheLineBytes) {
        __builtin_prefetch(outputs_[row] + at, 1);
      }
    }
  }

 private:
  static constexpr int64_t kBytes = sizeof(T);
  // A cache line of each column, if x is transposed.
  static constexpr int64_t kGatherRows = 16;

  static bool crowds_caches(int64_t stride) { return stride % 2048 == 0; }

  [[nodiscard]] bool is_plain() const { return x_.step == 1 && x_.dtype == dtype_of<T>(); }

  void copy_pairs(const Patch& rows, std::byte* to) const {
    const int64_t bytes = rows.columns * kBFloat16.bytes();
    for (int64_t row = 0; row < rows.rows; ++row, to += stride_) {
      std::copy_n(rows.data + row * rows.stride * kBFloat16.bytes(), bytes, to);
      std::fill(to + bytes, to + round_up(bytes, kCacheLineBytes), std::byte{});
    }
  }

  void prepare(int64_t first, const Patch& rows) {
    std::byte* to = &copies_[first * parts_ * stride_];
    if (settings_.compute == Compute::kFloat) return kernels_.gather(rows, to, stride_ / kBytes);
    if (form_ == Form::kPairs && x_.dtype == kBFloat16 && x_.step == 1) return copy_pairs(rows, to);
    if (!is_plain()) kernels_.gather(rows, gathered_.data(), rows.columns);
    const T* values = is_plain() ? reinterpret_cast<const T*>(rows.data) : gathered_.data();
    const int64_t stride = is_plain() ? rows.stride : rows.columns;
    for (int64_t row = 0; row < rows.rows; ++row) {
      std::byte* own = to + row * parts_ * stride_;
      scales_[first + row] =
          kernels_.of<T>().quantize(values + row * stride, rows.columns, form_, own, stride_);
      if (add_notes_ != nullptr) add_notes_(own, lines_);
    }
  }

  const Rows& x_;
  const MutableRows& y_;
  layer::Settings settings_;
  const MicroKernels& kernels_;
  int64_t parts_;
  Form form_;
  decltype(Multiplier::add_notes) add_notes_;
  int64_t lines_;
  bool in_place_;
  int64_t stride_;
  Buffer<std::byte> copies_;
  Buffer<T> gathered_;
  std::vector<double> scales_;
  std::vector<std::byte*> outputs_;
  int64_t first_ = -1;
  int64_t count_ = 0;
};

}  // namespace oarlock::cpu
