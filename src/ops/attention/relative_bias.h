// A call's relative_bias and its positions, on the CPU.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>

#include "core/call.h"
#include "core/floats.h"
#include "ops/attention/key_limits.h"
#include "ops/attention/positions.h"

namespace oarlock::attention {

class RelativeBias {
 public:
  /// Throws for a position that is too large.
  RelativeBias(const Call& call, const KeyLimits& limits);

  [[nodiscard]] int32_t entry_of(int32_t query, int32_t key) const {
    return entry_for(queries[query], keys[key], middle);
  }
  [[nodiscard]] double at(int64_t head, int32_t entry) const;

  /// A head's entries from the last that some pair may get to the first, `step` apart.
  template <class To>
  void read_backwards(int64_t head, To* to, int64_t step) const {
    const int64_t stride = table_.strides()[1];
    visit_float(table_.dtype(), [&, count = reach()]<class T>(T) {
      const T* from = table_.data<T>() + (head * table_.strides()[0] + last_entry * stride);
      for (int64_t done = 0; done < count; ++done) {
        to[done * step] = static_cast<To>(static_cast<SumOf<T>>(from[-done * stride]));
      }
    });
  }

  /// How many entries some pair may get.
  [[nodiscard]] int32_t reach() const { return last_entry - first_entry + 1; }

  /// Writes the table's gradient. `parts` is [B, H, `lots`, reach], and is added up in that order.
  void write_gradient(std::span<const double> parts, int64_t lots,
                      const MutableTensorView& gradient) const;

  Positions queries;
  Positions keys;
  int32_t middle;
  /// No pair gets an entry outside these.
  int32_t first_entry = 0;
  int32_t last_entry = 0;

 private:
  TensorView table_;
  std::optional<Tensor> query_positions_;
  std::optional<Tensor> key_positions_;
};

/// For the rule.
void check_relative_bias(const Call& call);

}  // namespace oarlock::attention
