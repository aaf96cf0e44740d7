// Attention over keys that the model chooses in each call, and the choosing.
//
//   const Tensor indices = top_keys(q, k, 16, {.block_size = 64, .causal = true});
//   const auto [out, lse] = selected_attention(q, k, v, indices, {.block_size = 64, .causal =
//   true});
//
// q, k and v are as in attention.h. `indices` is [B, G, Lq, n], of int32 or int64, where G is 1,
// Hkv or H. Each entry names a block of keys. Order does not matter, a repeated entry counts once,
// and a negative one is padding.
#pragma once

#include <cstdint>
#include <optional>

#include "oarlock/attention.h"

namespace oarlock {

/// Those that AttentionOptions has too mean the same.
struct SelectedOptions {
  /// The keys in a block. The last block may be short.
  int64_t block_size = 1;
  /// Hides the keys after each query's own. The last query lines up with the last key.
  bool causal = false;
  std::optional<TensorView> key_range{};
  std::optional<TensorView> key_mask{};
  std::optional<double> scale{};
  std::optional<double> softcap{};
  double dropout = 0;
  std::optional<int64_t> seed{};
  AttentionCompute compute = AttentionCompute::kFloat;
};

/// As sparse_attention on the same pairs. An index past the last block throws ValueError. On a GPU,
/// its query's results are NaN instead.
OARLOCK_API AttentionOutputs<Tensor> selected_attention(const TensorView& q, const TensorView& k,
                                                        const TensorView& v,
                                                        const TensorView& indices,
                                                        const SelectedOptions& options = {});

/// The same, into the caller's memory.
OARLOCK_API void selected_attention_into(const AttentionOutputs<MutableTensorView>& outputs,
                                         const TensorView& q, const TensorView& k,
                                         const TensorView& v, const TensorView& indices,
                                         const SelectedOptions& options = {});

/// As sparse_attention_backward.
OARLOCK_API AttentionGradients<Tensor> selected_attention_backward(
    const TensorView& grad, const TensorView& q, const TensorView& k, const TensorView& v,
    const TensorView& out, const TensorView& lse, const TensorView& indices,
    const SelectedOptions& options = {}, const std::optional<TensorView>& grad_lse = {});

/// The same, into the caller's memory.
OARLOCK_API void selected_attention_backward_into(
    const AttentionGradients<MutableTensorView>& gradients, const TensorView& grad,
    const TensorView& q, const TensorView& k, const TensorView& v, const TensorView& out,
    const TensorView& lse, const TensorView& indices, const SelectedOptions& options = {},
    const std::optional<TensorView>& grad_lse = {});

struct TopKeysOptions {
  /// [B, H, Lq], of q's type or float32. By default they are 1.
  std::optional<TensorView> weights{};
  /// Whether each head's q·k counts only where it is positive.
  bool relu = false;
  int64_t block_size = 1;
  bool causal = false;
  std::optional<TensorView> key_range{};
  std::optional<TensorView> key_mask{};
  AttentionCompute compute = AttentionCompute::kFloat;
};

/// Each query's `count` best blocks, as int32 [B, Hkv, Lq, count]: rising, and then -1.
///
/// A key's score is the sum of weight * q·k over the heads that share it, and a block's is that of
/// its best allowed key. Ties go to the lower index, and a key whose score is NaN is left out.
OARLOCK_API Tensor top_keys(const TensorView& q, const TensorView& k, int64_t count,
                            const TopKeysOptions& options = {});

/// The same, into the caller's memory, whose last dimension is the count.
OARLOCK_API void top_keys_into(const MutableTensorView& indices, const TensorView& q,
                               const TensorView& k, const TopKeysOptions& options = {});

}  // namespace oarlock
