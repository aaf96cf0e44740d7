// Which keys each query attends to.
//
//   const std::vector<int> first = {0};
//   const Pattern pattern = Pattern::window(4096, 256, 256) | Pattern::global_tokens(4096, first);
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "oarlock/export.h"
#include "oarlock/tensor.h"

namespace oarlock {

/// The most queries, and the most keys, that a pattern has.
inline constexpr int64_t kMaxLength = int64_t{1} << 30;

/// A number of queries and of keys. One length stands for both.
struct Extent {
  Extent(int64_t length) : queries(length), keys(length) {}
  Extent(int64_t queries, int64_t keys) : queries(queries), keys(keys) {}

  int64_t queries;
  int64_t keys;
};

/// The keys start, start + step, and so on: `count` of them.
struct KeyRun {
  int32_t start = 0;
  int32_t count = 0;
  int32_t step = 1;

  [[nodiscard]] int32_t last() const { return start + (count - 1) * step; }
  bool operator==(const KeyRun&) const = default;
};

/// One axis of a grid of tokens, and the window along it.
struct GridAxis {
  int64_t size = 1;
  int64_t kernel_size = 1;
  int64_t dilation = 1;
  /// So many neighbouring queries share one window.
  int64_t stride = 1;
  /// Whether the window ends at the query.
  bool causal = false;
};

/// Where a causal pattern's diagonal lies, if Lq and Lk differ.
enum class Corner {
  kBottomRight,  ///< the last query lines up with the last key, as in a KV cache
  kTopLeft,      ///< the first query lines up with the first key, as in PyTorch's is_causal
};

/// A pattern's pairs in compressed rows.
struct PatternCsr {
  Tensor offsets;  ///< int64 [..., Lq + 1]
  Tensor columns;  ///< int32 [..., nnz], rising in each row, and 0 past a head's last offset
};

namespace detail {
struct PatternStorage;
}

/// An immutable set of (query, key) pairs, of shape [Lq, Lk], [H, Lq, Lk] or [B, H, Lq, Lk].
///
/// It is checked when made and planned on first use, so make it once and reuse it. Copies are cheap
/// and share their plans. Indices may be of any integer type, in any order, and repeated.
/// Where Lq and Lk differ, `causal`, `window` and `global_tokens` line the last query up with the
/// last key, as a KV cache does.
///
/// A large pattern that is made from rules keeps only its formula. `row`, `run_offsets`, `runs` and
/// `index` list its runs on first use, and throw MemoryError if they are too many.
class OARLOCK_API Pattern {
 public:
  /// offsets [..., Lq + 1], columns [..., nnz]. Columns past a head's last offset are padding.
  static Pattern from_csr(const TensorView& offsets, const TensorView& columns, Extent shape);
  /// mask [..., Lq, Lk], of booleans or integers: what is not zero is a pair.
  static Pattern from_mask(const TensorView& mask);
  /// queries [n], keys [n]: the pairs (queries[i], keys[i]).
  static Pattern from_edges(const TensorView& queries, const TensorView& keys, Extent shape);
  /// The inverse of run_offsets() and runs(). Checks everything, so stored data is safe here.
  static Pattern from_runs(const TensorView& run_offsets, const TensorView& runs,
                           const Dims& shape);

  /// The pairs for which `rule(query, key)` is true. It is called for every pair, from any thread.
  static Pattern from_rule(const std::function<bool(int64_t, int64_t)>& rule, Extent shape);

  /// All the pairs.
  static Pattern full(Extent shape);
  /// Each query attends to itself and to all before it.
  static Pattern causal(Extent shape, Corner corner = Corner::kBottomRight);
  /// NATTEN's windows, on a row-major grid of 1 to 3 axes. They shift inward at the edges.
  static Pattern neighborhood(const std::vector<GridAxis>& axes);
  /// key = query + t * dilation, for -left <= t <= right.
  static Pattern window(Extent shape, int64_t left, int64_t right = 0, int64_t dilation = 1);
  /// tokens [n]: these attend to all, and all attend to these.
  static Pattern global_tokens(Extent shape, const TensorView& tokens);
  /// block_mask [..., query blocks, key blocks], each entry of which stands for a whole block.
  static Pattern blocks(const TensorView& block_mask, Extent block_size);
  /// The same, with the last blocks cut short to fit `shape`.
  static Pattern blocks(const TensorView& block_mask, Extent block_size, Extent shape);
  /// lengths [n] or [B, H, n]: sequences packed end to end, each of which attends to all of itself.
  /// Several rows of [m, n] are refused, since they could be batch items or heads.
  static Pattern documents(const TensorView& lengths);
  /// Patterns of one shape, along a new first dimension: one for each head, say.
  static Pattern stack(std::span<const Pattern> patterns);

  /// Union, intersection and difference. Leading dimensions broadcast.
  Pattern operator|(const Pattern& other) const;
  Pattern operator&(const Pattern& other) const;
  Pattern operator-(const Pattern& other) const;
  /// The pairs that it lacks.
  Pattern operator~() const;
  /// queries [m], keys [n], both rising -> [..., m, n]: those rows and columns, numbered afresh.
  [[nodiscard]] Pattern select(const TensorView& queries, const TensorView& keys) const;
  /// Whether shapes and pairs are the same, however each was made.
  bool operator==(const Pattern& other) const;

  [[nodiscard]] const Dims& shape() const;
  [[nodiscard]] int64_t num_queries() const;
  [[nodiscard]] int64_t num_keys() const;
  /// The product of the leading dimensions.
  [[nodiscard]] int64_t num_heads() const;
  /// The number of pairs in the head that has most.
  [[nodiscard]] int64_t nnz() const;

  [[nodiscard]] PatternCsr to_csr() const;
  /// bool [..., Lq, Lk].
  [[nodiscard]] Tensor to_mask() const;
  /// queries [n], keys [n] -> int64 [..., n]: each pair's place in to_csr()'s columns.
  /// Throws for a pair that some head lacks.
  [[nodiscard]] Tensor index(const TensorView& queries, const TensorView& keys) const;
  /// int64 [n]: the keys that some query of some head attends to, rising.
  [[nodiscard]] Tensor used_keys() const;
  /// float32 [..., rows, columns]: a picture of at most `cells`, each the share of its pairs
  /// present.
  [[nodiscard]] Tensor density(Extent cells) const;

  /// One query's keys, rising. `head` counts through the leading dimensions, row-major.
  [[nodiscard]] std::span<const KeyRun> row(int64_t head, int64_t query) const;
  /// int64 [heads * Lq + 1]: where each row starts in runs().
  [[nodiscard]] TensorView run_offsets() const;
  /// int32 [n, 3]: start, count and step.
  [[nodiscard]] TensorView runs() const;

  // Copies only, so that no Pattern is ever left empty by a move.
  Pattern(const Pattern&) = default;
  Pattern& operator=(const Pattern&) = default;

 private:
  friend struct detail::PatternStorage;
  explicit Pattern(std::shared_ptr<const detail::PatternStorage> storage)
      : storage_(std::move(storage)) {}

  std::shared_ptr<const detail::PatternStorage> storage_;
};

/// Such as "Pattern(shape=[4096, 4096], nnz=2035456, density=12.1%)".
OARLOCK_API std::string to_string(const Pattern& pattern);

}  // namespace oarlock
