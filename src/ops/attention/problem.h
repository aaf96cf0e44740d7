// A checked attention call on the CPU, with its parts named.
#pragma once

#include <cstdint>
#include <optional>

#include "core/call.h"
#include "core/floats.h"
#include "core/pattern/storage.h"
#include "ops/attention/dropout.h"
#include "ops/attention/key_limits.h"
#include "ops/attention/relative_bias.h"

namespace oarlock::attention {

/// A [B, H, L, D] tensor, or a [B, H, L] one, such as a bias with a row for each pair.
template <class T>
struct Heads {
  template <class View>
  explicit Heads(const View& view)
      : data(view.template data<std::remove_const_t<T>>()),
        batch_stride(view.strides()[0]),
        head_stride(view.strides()[1]),
        row_stride(view.strides()[2]),
        column_stride(view.rank() > 3 ? view.strides()[3] : 0) {}

  [[nodiscard]] T* row(int64_t batch, int64_t head, int64_t index) const {
    return data + (batch * batch_stride + head * head_stride + index * row_stride);
  }
  [[nodiscard]] T& at(int64_t batch, int64_t head, int64_t index, int64_t column = 0) const {
    return row(batch, head, index)[column * column_stride];
  }

  T* data;
  int64_t batch_stride;
  int64_t head_stride;
  int64_t row_stride;
  int64_t column_stride;
};

/// Which head of a pattern, or of the indices, each head of q uses.
class HeadMap {
 public:
  /// `own` has up to two sizes, which broadcast against [B, H] or [B, Hkv].
  HeadMap(const Dims& own, int64_t heads, int64_t heads_per_kv);

  [[nodiscard]] int64_t of(int64_t batch, int64_t head) const {
    return batch * strides_[0] + head / sharing_heads_ * strides_[1];
  }
  /// Whether the heads that share their keys use the same one.
  [[nodiscard]] bool is_shared() const { return strides_[1] == 0 || sharing_heads_ > 1; }

 private:
  Dims strides_;
  /// The heads of q for each of its own, if it has several.
  int64_t sharing_heads_ = 1;
};

/// The indices of selected_attention.
class Selection {
 public:
  Selection(const Call& call, const TensorView& indices, int64_t keys);

  /// Steps from the first element to a query's entries, in one of the G lists.
  [[nodiscard]] int64_t start(int64_t batch, int64_t list, int64_t query) const {
    const Dims& strides = indices.strides();
    return batch * strides[0] + list * strides[1] + query * strides[2];
  }
  /// Throws for an entry that is past the last block.
  [[noreturn]] void refuse(int64_t batch, int64_t list, int64_t query, int64_t place,
                           int64_t value) const;

  const TensorView& indices;
  int64_t block_size;
  int64_t blocks;

 private:
  const Call& call_;
};

/// All of a call that does not depend on the element type.
class Geometry : public KeyLimits {
 public:
  explicit Geometry(const Call& call)
      : Geometry(call, call.input("q").shape(), call.input("v").shape()) {}

  /// Which of the pattern's heads this head of q uses.
  [[nodiscard]] int64_t pattern_head(int64_t batch, int64_t head) const {
    return pattern_heads_.of(batch, head);
  }

  /// The pairs are those of one of these two, or else all, as far as the limits allow.
  const Pattern* pattern;
  std::optional<Selection> selection;
  int64_t batches;
  int64_t heads;
  int64_t kv_heads;
  int64_t heads_per_kv;
  int head_size;
  int value_size;
  double scale;
  std::optional<double> softcap;
  std::optional<RelativeBias> relative_bias;
  Dropout dropout;
  uint64_t seed;

 private:
  Geometry(const Call& call, const Dims& q, const Dims& v);

  HeadMap pattern_heads_;
};

template <class T>
struct Inputs : Geometry {
  explicit Inputs(const Call& call)
      : Geometry(call), q(call.input("q")), k(call.input("k")), v(call.input("v")) {
    if (const TensorView* given = input_if_any(call, "bias")) bias.emplace(*given);
  }

  Heads<const T> q, k, v;
  std::optional<Heads<const T>> bias;
};

template <class T>
struct ForwardProblem : Inputs<T> {
  explicit ForwardProblem(Call& call)
      : Inputs<T>(call), out(call.output("out")), lse(call.output("lse")) {}

  Heads<T> out;
  Heads<SumOf<T>> lse;
};

template <class T>
struct BackwardProblem : Inputs<T> {
  explicit BackwardProblem(Call& call)
      : Inputs<T>(call),
        grad(call.input("grad")),
        out(call.input("out")),
        lse(call.input("lse")),
        dq(call.output("dq")),
        dk(call.output("dk")),
        dv(call.output("dv")) {
    if (const TensorView* given = call.optional_input("grad_lse")) grad_lse.emplace(*given);
    if (this->bias && call.has("dbias")) dbias = call.output("dbias");
    if (this->relative_bias && call.has("drelative_bias")) {
      drelative_bias = call.output("drelative_bias");
    }
  }

  Heads<const T> grad, out;
  Heads<const SumOf<T>> lse;
  std::optional<Heads<const SumOf<T>>> grad_lse;
  Heads<T> dq, dk, dv;
  /// In the bias's own shape, so several heads may add to one of its rows.
  std::optional<MutableTensorView> dbias;
  std::optional<MutableTensorView> drelative_bias;
};

}  // namespace oarlock::attention
