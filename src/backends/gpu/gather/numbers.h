// Row-major floats of any of the four types, and lists of items that share a key.
#pragma once

#include <cstdint>

#include "backends/gpu/any_type.h"
#include "backends/gpu/elementwise/radix_sort.h"

namespace oarlock::gpu::gather {

using elementwise::Indices;

/// They are read and written as Sum. Its type has no bits for an operand that was left out.
template <class Sum>
struct Numbers {
  OARLOCK_DEVICE Sum operator[](int64_t place) const {
    if (dtype.bits > 16) return element_at<Sum>(data, place);
    return dtype.kind == DType::Kind::kFloat ? widen(element_at<Float16>(data, place))
                                             : widen(element_at<BFloat16>(data, place));
  }

  OARLOCK_DEVICE void set(int64_t place, double value) const {
    if (dtype.bits > 16) {
      static_cast<Sum*>(data)[place] = static_cast<Sum>(value);
    } else if (dtype.kind == DType::Kind::kFloat) {
      static_cast<Float16*>(data)[place] = narrow<Float16>(static_cast<float>(value));
    } else {
      static_cast<BFloat16*>(data)[place] = narrow<BFloat16>(static_cast<float>(value));
    }
  }

  [[nodiscard]] OARLOCK_ANYWHERE bool exists() const { return dtype.bits > 0; }

  void* data = nullptr;
  DType dtype{DType::Kind::kFloat, 0};
};

template <class Sum>
Numbers<Sum> input_of(const Call& call, const char* name) {
  if (!call.has(name)) return {};
  return {call.input(name).handle(), call.input(name).dtype()};
}

template <class Sum>
Numbers<Sum> output_of(const Call& call, const char* name) {
  if (!call.has(name)) return {};
  return {call.output(name).handle(), call.output(name).dtype()};
}

/// The items of each key, in their own order.
struct Groups {
  [[nodiscard]] OARLOCK_DEVICE Strided<int64_t> places_of(int64_t key) const {
    return {offsets[key], offsets[key + 1], 1};
  }

  Indices offsets;
  Indices items;
};

/// An item whose key is `count` is in no group.
inline Groups group_by(const Call& call, Indices keys, int64_t items, int64_t count) {
  const elementwise::Keyed sorted = elementwise::sorted_by_key(call, {keys}, items, count + 1);
  const Indices offsets = elementwise::new_indices(call, count + 1, items > INT32_MAX);
  call.for_each(count + 1, [=] __device__(int64_t key) {
    offsets.set(key, sorted.keys.lower_bound(0, items, key));
  });
  return {offsets, sorted.entries};
}

/// Turns some scores into weights. `each(visit)` calls `visit` with each of them.
template <class Sum, class Each>
OARLOCK_DEVICE void take_softmax(const Each& each) {
  Sum top = -infinity<Sum>();
  each([&](const Sum& score) { top = larger(top, score); });
  // A row of -inf gives zeros.
  if (top == -infinity<Sum>()) top = 0;
  double total = 0;
  each([&](Sum& score) { total += score = std::exp(score - top); });
  const auto inverse = static_cast<Sum>(total == 0 ? 0 : 1 / total);
  each([&](Sum& weight) { weight *= inverse; });
}

}  // namespace oarlock::gpu::gather
