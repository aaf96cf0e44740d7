// What an instruction set supplies to the element-wise traversals, which are compiled once.
#pragma once

#include <cstdint>
#include <limits>

#include "backends/cpu/elementwise/upcoming.h"
#include "core/given_outputs.h"
#include "core/sparse/indices.h"
#include "ops/elementwise/operations.h"

namespace oarlock::cpu::elementwise {

using oarlock::elementwise::Operation;
using oarlock::elementwise::operation_of;
using oarlock::elementwise::sparse_storage;
using oarlock::elementwise::Traversal;
using oarlock::elementwise::traversal_of;

/// Places in what is kept for each of the two operands.
enum Side { kA, kB };

/// How many elements a kernel may read or write past its last one, where it says so.
inline constexpr int kSlack = 96;

/// Elements side by side, or one that stands for them all.
struct Numbers {
  const void* data;
  bool repeats = false;
};

/// out[k] = x[k] op y[k]. `out` may be x or y.
using Combine = void (*)(void* out, Numbers x, Numbers y, int64_t count);

/// Up to 64 entries of two patterns, in merged order. An entry that both have is there twice, first
/// as a's and then as b's, and always within one word.
struct MergedWord {
  uint64_t from_b;
  uint64_t twins;  ///< b's entries that a has too
  int length;
};

/// Which of up to 64 entries of a union come from an operand.
struct Presence {
  uint64_t bits;
  int length;
};

/// An operand's items, and which entries of a union they are for. Kernels read into their slack.
struct Share {
  const void* items;
  const Presence* words;
};

/// As Combine, over the `count` entries of a union, with zero where an operand has no item.
using Unite = void (*)(void* out, Share x, Share y, int64_t count);

/// The entries that two stretches of patterns have in common.
struct Matches {
  int32_t* in_a;
  int32_t* in_b;
  /// If not null, these get one for each word.
  Presence* has_a = nullptr;
  Presence* has_b = nullptr;
};

/// A stretch of one pattern, to be merged with another's. The row of entry k, times the number of
/// columns, is bases[k]; with its column added, that must be below kMostKeys.
struct KeySource {
  Strip columns;
  const int32_t* bases;
  int count;
  int32_t* scratch;  ///< room for `count` keys, and slack on both sides
};

inline constexpr int64_t kMostKeys = std::numeric_limits<int32_t>::max() - 1;

struct ElementwiseKernels {
  Combine (*combine)(Operation, DType);
  Unite (*unite)(Operation, DType);

  bool (*is_orderly)(const sparse::Compressed&, const sparse::Cut& from, const sparse::Cut& to);

  /// Repeats item r of `from` up to place ends[r], for each row. It writes into slack.
  void (*spread)(const void* from, DType, const int32_t* ends, int rows, void* to);

  /// Returns how many words it wrote.
  int (*merge)(const KeySource& a, const KeySource& b, MergedWord* words, Upcoming&);

  int (*count_twins)(const MergedWord* words, int count);

  /// Returns how many there are.
  int (*find_matches)(const MergedWord* words, int count, const Matches&);

  /// For each of `ends`, how many of the rising `places` are below it. `scratch` has room for two
  /// words for each 64 places.
  void (*count_below)(const int32_t* places, int count, const int32_t* ends, int rows,
                      uint64_t* scratch, int32_t* below);
};

// The tuned kernels, on any instruction set's micro-kernels.
void run_forward(Call& call, const ElementwiseKernels& kernels);
void run_backward(Call& call, const ElementwiseKernels& kernels);
void run_sum(Call& call, const ElementwiseKernels& kernels);
void run_sum_backward(Call& call, const ElementwiseKernels& kernels);

}  // namespace oarlock::cpu::elementwise
