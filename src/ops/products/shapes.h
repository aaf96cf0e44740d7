// The shapes of the products' operands and results.
#pragma once

#include "core/call.h"
#include "core/layout.h"

namespace oarlock::products {

/// As in NumPy, a vector's dimension is summed away.
inline Dims product_shape(const Dims& a, const Dims& b) {
  return leading_dims(a, 1) + b.slice(1, b.size());
}

/// a's shape, with 1 along each axis that a checked call of `sum` adds up.
inline Dims summed_shape(const Call& call) {
  Dims shape = call.array("a").shape();
  const std::optional<int64_t> summed = call.attribute<int64_t>("axis");
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (summed.value_or(axis) == axis) shape[axis] = 1;
  }
  return shape;
}

}  // namespace oarlock::products
