// Attention over any set of (query, key) pairs, with its gradients.
//
//   const auto [out, lse] = sparse_attention(q, k, v, Pattern::causal(1024));
//   const auto [dq, dk, dv] = sparse_attention_backward(grad, q, k, v, out, lse, pattern);
//
// q is [B, H, Lq, D], k is [B, Hkv, Lk, D] and v is [B, Hkv, Lk, Dv], all of one type: float32,
// float64, float16 or bfloat16. The last two are summed in float32, which is then lse's type.
// Hkv divides H. B, or B and H, may be left out. A query with no key gives zeros.
// Without a pattern, every pair counts that the options allow.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "oarlock/export.h"
#include "oarlock/pattern.h"
#include "oarlock/tensor.h"

namespace oarlock {

/// The largest D, and the largest Dv.
inline constexpr int64_t kMaxHeadSize = 16384;

/// The type to which the matrix products may round their operands, the weights and gradients too.
/// Softmax and all sums stay float32. Where that is no faster, the call runs as kFloat.
enum class AttentionCompute {
  kFloat,     ///< nothing is rounded
  kBFloat16,  ///< for bfloat16 or float32 inputs
  kFloat16,   ///< for float16 inputs
};

struct AttentionOptions {
  /// What multiplies each q·k. The default is 1/√D.
  std::optional<double> scale{};
  /// [B, Lk], of booleans or integers. A key whose entry is zero is hidden, and is never read.
  std::optional<TensorView> key_mask{};
  /// [..., nnz], of q's type: what is added to each pair's score, in Pattern::to_csr()'s order. Its
  /// leading dimensions broadcast against [B, H].
  std::optional<TensorView> bias{};
  /// Turns a score s into softcap * tanh(s / softcap), before the bias is added.
  std::optional<double> softcap{};
  /// The chance that a pair's weight becomes zero. The others are divided by 1 - dropout.
  double dropout = 0;
  /// Which pairs are dropped. Dropout needs one: a new one for each step, and the same backward.
  std::optional<int64_t> seed{};
  AttentionCompute compute = AttentionCompute::kFloat;
  /// [B, Lq, 2], of integers: each query sees only the keys from the first number up to, and
  /// without, the second. They are clipped to the keys that exist.
  std::optional<TensorView> key_range{};
  /// [H, n] or [n], with n odd, of q's type or float32. After the soft cap, a pair's score gains
  /// entry clamp(key's position - query's position + n / 2, 0, n - 1).
  std::optional<TensorView> relative_bias{};
  /// [Lq] and [Lk], of integers. By default keys count from 0, and the last query lines up with the
  /// last key.
  std::optional<TensorView> query_positions{};
  std::optional<TensorView> key_positions{};
};

template <class T>
struct AttentionOutputs {
  T out;  ///< [B, H, Lq, Dv]
  T lse;  ///< [B, H, Lq]: the natural log of each row's sum of exp(score)
};

/// It unpacks as `[dq, dk, dv]`, however many of the options have gradients.
template <class T>
struct AttentionGradients {
  T dq;
  T dk;
  T dv;
  std::optional<T> dbias{};           ///< shaped like the bias
  std::optional<T> drelative_bias{};  ///< shaped like the table

  template <size_t kPlace>
  [[nodiscard]] const T& get() const {
    return kPlace == 0 ? dq : kPlace == 1 ? dk : dv;
  }
  template <size_t kPlace>
  [[nodiscard]] T& get() {
    return kPlace == 0 ? dq : kPlace == 1 ? dk : dv;
  }
};

/// The options whose gradients are computed too. The others cost nothing.
struct WantedGradients {
  bool bias = false;
  bool relative_bias = false;
};

template <class T>
struct BiasedAttentionGradients {
  T dq;
  T dk;
  T dv;
  T dbias;
};

OARLOCK_API AttentionOutputs<Tensor> sparse_attention(const TensorView& q, const TensorView& k,
                                                      const TensorView& v,
                                                      const std::optional<Pattern>& pattern,
                                                      const AttentionOptions& options = {});

/// The same, into the caller's memory.
OARLOCK_API void sparse_attention_into(const AttentionOutputs<MutableTensorView>& outputs,
                                       const TensorView& q, const TensorView& k,
                                       const TensorView& v, const std::optional<Pattern>& pattern,
                                       const AttentionOptions& options = {});

/// The gradients, given `grad` for `out`. All else is as the forward call took and gave it.
/// `grad_lse` is the gradient for `lse`, if the loss depends on that too.
OARLOCK_API AttentionGradients<Tensor> sparse_attention_backward(
    const TensorView& grad, const TensorView& q, const TensorView& k, const TensorView& v,
    const TensorView& out, const TensorView& lse, const std::optional<Pattern>& pattern,
    const AttentionOptions& options = {}, const std::optional<TensorView>& grad_lse = {},
    WantedGradients wanted = {});

/// The same, into the caller's memory. An option's gradient is computed if it has a place.
OARLOCK_API void sparse_attention_backward_into(
    const AttentionGradients<MutableTensorView>& gradients, const TensorView& grad,
    const TensorView& q, const TensorView& k, const TensorView& v, const TensorView& out,
    const TensorView& lse, const std::optional<Pattern>& pattern,
    const AttentionOptions& options = {}, const std::optional<TensorView>& grad_lse = {});

/// With the gradient of options.bias, which must be there, as a fourth value to unpack.
OARLOCK_API BiasedAttentionGradients<Tensor> biased_attention_backward(
    const TensorView& grad, const TensorView& q, const TensorView& k, const TensorView& v,
    const TensorView& out, const TensorView& lse, const Pattern& pattern,
    const AttentionOptions& options, const std::optional<TensorView>& grad_lse = {});

/// The same, into the caller's memory.
OARLOCK_API void biased_attention_backward_into(
    const BiasedAttentionGradients<MutableTensorView>& gradients, const TensorView& grad,
    const TensorView& q, const TensorView& k, const TensorView& v, const TensorView& out,
    const TensorView& lse, const Pattern& pattern, const AttentionOptions& options,
    const std::optional<TensorView>& grad_lse = {});

}  // namespace oarlock

template <class T>
struct std::tuple_size<oarlock::AttentionGradients<T>> : std::integral_constant<size_t, 3> {};

template <size_t kPlace, class T>
struct std::tuple_element<kPlace, oarlock::AttentionGradients<T>> : std::type_identity<T> {};
