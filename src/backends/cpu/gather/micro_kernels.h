// What an instruction set supplies to the operators that walk lists of entries: the sparse
// products, edge_attention and attention_weights.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/sparse/indices.h"

namespace oarlock::cpu::gather {

/// Kernels prefetch for the entry this far on.
inline constexpr int kAhead = 12;
/// Scratch has this much room after its end, and a padded row is a multiple of it.
inline constexpr int kWidestVectorBytes = 64;

/// Some neighbouring rows of a list of entries. Rows and entries count from its own first.
struct Stretch {
  int64_t rows;
  int64_t entries;
  /// Where each row starts, and where the last one ends.
  const int64_t* starts;
  /// For each entry, and for kAhead more, the row that it names in another array.
  const int64_t* others = nullptr;
  /// For each entry, its own row.
  const int32_t* own = nullptr;
};

/// An array of [rows, heads, width], whose last dimension is contiguous. Strides count bytes.
struct Rows {
  template <class T = std::byte>
  [[nodiscard]] [[gnu::always_inline]] T* at(int64_t row, int64_t head = 0) const {
    return reinterpret_cast<T*>(data + (row * stride + head * head_stride));
  }
  [[nodiscard]] Rows from(int64_t row) const {
    return {at(row), stride, head_stride, heads, width};
  }
  [[nodiscard]] Rows head(int64_t index) const { return {at(0, index), stride, 0, 1, width}; }

  std::byte* data;
  int64_t stride;
  int64_t head_stride;
  int64_t heads;
  int64_t width;
};

/// A factor of a small product, which is read a number at a time. Its steps count elements.
struct Factor {
  const void* data;
  int64_t rows;
  int64_t columns;
  int64_t row_step;
  int64_t column_step;
};

/// What is thrown for a bad index. A full check can then name it.
struct OutOfRange {};

/// What makes a score score_vector · leaky_relu(own + other + mapped).
struct Additive {
  const void* score_vector;
  double negative_slope;
  /// A padded row for each entry, or null.
  void* mapped;
  /// The elements in a padded row, which holds all the heads.
  int64_t padded;
};

enum class Write { kSet, kAdd };

/// For one type. A weight or a score is one of [entries, heads].
struct TypedKernels {
  /// out[row] = the sum of weight * x[other], over the row's entries.
  void (*add_up)(const Stretch&, const void* weights, const Rows& x, const Rows& out);
  /// out[other] += weight * x[row], for one head. out's rows are padded.
  void (*scatter)(const Stretch&, const void* weights, const Rows& x, const Rows& out);
  /// The same two for contiguous vectors. They check the entries' indices where those lie.
  /// `scratch` has an element for each entry.
  void (*add_up_vector)(const Stretch&, Strip indices, int64_t limit, const void* weights,
                        const void* x, void* out, void* scratch);
  void (*scatter_vector)(const Stretch&, Strip indices, int64_t limit, const void* weights,
                         const void* x, void* out);
  /// score = factor * own[row] · x[other]. The factor is 1 unless the type is a real float.
  void (*dots)(const Stretch&, const Rows& own, const Rows& x, double factor, void* scores, Write);

  // The rest are only for real floats.

  /// The heads of `own` and of x lie side by side, in these two.
  void (*additive_scores)(const Stretch&, const Rows& own, const Rows& x, const Additive&,
                          double factor, void* scores) = nullptr;
  /// Takes each entry's terms: its score's gradient, times the slope of leaky_relu. It adds them to
  /// its row of `sums`, and writes their products with score_vector over its row of `mapped`. All
  /// rows are padded, as is `dscore_vector`, which it adds to unless that is null. `scratch` has a
  /// row for each entry.
  void (*additive_terms)(const Stretch&, const Rows& own, const Rows& x, const Additive&,
                         const void* dscores, void* sums, void* dscore_vector,
                         void* scratch) = nullptr;
  /// Scores become weights. In these two, `scratch` is as long as the weights.
  void (*softmax)(const Stretch&, int64_t heads, void* values, void* scratch) = nullptr;
  /// The weights' gradients become the scores', times the factor.
  void (*softmax_backward)(const Stretch&, int64_t heads, const void* weights, double factor,
                           void* values, void* scratch) = nullptr;
  /// out = a @ b, for one head.
  void (*multiply)(const Factor& a, const Rows& b, const Rows& out, Write) = nullptr;
  /// Applies the soft cap to scratch, and writes its slopes.
  void (*cap)(double softcap, int64_t count, void* scores, void* slopes) = nullptr;
};

struct Kernels {
  const TypedKernels& (*of)(DType);
  /// Returns whether all the indices are from 0 to below `limit`. It widens them too, unless `to`
  /// is null.
  bool (*read_indices)(Strip indices, int64_t count, int64_t limit, int64_t* to);
  /// To a type of 16 bits.
  void (*narrow)(const float* from, int64_t count, DType dtype, void* to);
  /// to[column][row] = from[row][column], for items of 4 or 8 bytes. Strides count items.
  void (*transpose)(const void* from, int64_t from_stride, int64_t rows, int64_t columns,
                    int item_bytes, void* to, int64_t to_stride);
};

}  // namespace oarlock::cpu::gather
