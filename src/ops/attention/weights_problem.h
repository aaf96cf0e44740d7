// A checked call of attention_weights on the CPU, with its parts named.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ops/attention/problem.h"
#include "ops/kit/case.h"

namespace oarlock::attention {

/// The first `count` of each are in use. The other keys are 0, or some that were listed before.
struct ListedPairs {
  void reserve(int64_t more) {
    if (count + more <= std::ssize(keys)) return;
    keys.resize(2 * count + more);
    places.resize(keys.size());
  }

  int64_t count = 0;
  std::vector<int64_t> keys;
  /// Among their head's pairs.
  std::vector<int64_t> places;
};

class WeightsProblem : public KeyLimits {
 public:
  explicit WeightsProblem(const Call& call);

  /// How many of its head's pairs come before a row.
  [[nodiscard]] int64_t first_place(int64_t batch, int64_t head, int64_t query) const;
  /// Adds the row's pairs that no option hides. From its first place, it gives the next row's.
  int64_t list_row(int64_t batch, int64_t head, int64_t query, int64_t place,
                   ListedPairs& listed) const;

  int64_t batches;
  int64_t heads;
  int64_t kv_heads;
  int64_t heads_per_kv;
  int64_t head_size;
  /// In the head that has most.
  int64_t pairs;
  /// Of keys, in an average head.
  int64_t runs = 0;
  double scale;
  std::optional<double> softcap;
  const TensorView* bias;
  std::optional<RelativeBias> relative_bias;

 private:
  const PatternStorage& pattern_;
  const std::vector<int64_t>& pairs_before_;
  HeadMap pattern_heads_;
};

void reference_weights(Call& call);
void reference_weights_backward(Call& call);
void weights_cases(std::string_view op, DType dtype, const VisitCase& visit);

}  // namespace oarlock::attention
