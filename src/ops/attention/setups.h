// Describing a case of attention in a few fields, and making its tensors.
#pragma once

#include <array>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "oarlock/pattern.h"
#include "ops/kit/case.h"

namespace oarlock::attention {

enum class Ranges {
  kNone,
  kWindow,  ///< int32, and one for the whole batch
  kAny,     ///< int64, at random, with empty rows and with bounds far past the keys
};

/// The indices of selected_attention. They are drawn at random, with repeats and padding.
struct Choice {
  int64_t entries = 0;
  int64_t block_size = 1;
  int64_t lists = 1;
  bool causal = false;
  /// Whether they are int64, and serve the whole batch.
  bool is_wide = false;
};

/// A relative bias.
struct Table {
  /// Empty for none.
  Dims shape{};
  /// Whether it has the type of the sums, not q's.
  bool is_wide = false;
  /// If not 0, each line of this many tokens starts a few positions after the last one's end. If it
  /// is negative, the positions are random.
  int64_t line = 0;
};

struct Setup {
  std::string name;
  std::optional<Pattern> pattern{};
  /// The numbers of queries and keys, where there is no pattern.
  std::array<int64_t, 2> extent{};
  int64_t batch = 1;
  int64_t heads = 1;
  int64_t kv_heads = 1;
  int64_t head_size = 8;
  int64_t value_size = 8;
  Layout layout = Layout::kRowMajor;
  std::optional<double> scale{};
  /// The share of keys that key_mask hides. They hold NaN.
  double hidden = 0;
  /// An input with one value that is not finite, in its middle row.
  std::string_view spoiled{};
  double spoiler = std::numeric_limits<double>::quiet_NaN();
  /// About the largest score. Its rounding error is an error in the weights.
  double score_size = 1;
  bool has_grad_lse = false;
  /// The leading dimensions of a bias.
  std::optional<Dims> bias{};
  /// A value for every seventh pair's bias.
  std::optional<double> odd_bias{};
  /// What is added to the first half of the bias. It and q and k are then whole numbers, so that
  /// with a scale of 1 every type has the same scores.
  std::optional<double> bias_shift{};
  std::optional<double> softcap{};
  double dropout = 0;
  /// Whether `compute` is the 16-bit type that goes with the case's.
  bool rounds = false;
  Ranges ranges = Ranges::kNone;
  Choice choice{};
  Table table{};
};

/// Gives the case key_range. `shape` is [B, Lq, Lk].
void add_key_range(Case& made, Ranges ranges, const Dims& shape, Layout layout);

/// Gives it a key_mask that hides this share of the keys, and makes those NaN in `hideable`.
void hide_keys(Case& made, double share, std::span<const MutableTensorView> hideable);

/// For a forward operator or its backward one.
void visit_setups(std::string_view op, DType dtype, std::span<const Setup> setups,
                  const VisitCase& visit);

}  // namespace oarlock::attention
