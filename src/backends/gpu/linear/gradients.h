// What the gradients' products take, beside the layer's own operands.
#pragma once

#include "backends/gpu/linear/activations.h"
#include "backends/gpu/product/matrix.h"
#include "core/weight/blocks.h"
#include "core/weight/scales.h"

namespace oarlock::gpu::linear {

/// Gives as much of `rest` as a 16-bit float holds, and leaves what remains.
template <class Half>
OARLOCK_DEVICE float take_term(float& rest) {
  float term = widen(narrow<Half>(rest));
  // A slope above 1 can carry a gradient just past the type's largest value.
  if (!is_finite(term)) term = widen(narrow<Half>(rest / 2));
  rest = is_finite(rest) ? rest - term : 0;
  return term;
}

template <class T>
OARLOCK_DEVICE void store_terms(const Matrix& to, Place place, Quad<SumOf<T>> rest) {
  if constexpr (kIsHalf<T>) {
    for (int number = 0; number < to.terms; ++number) {
      Quad<float> term;
      OARLOCK_UNROLL
      for (int item = 0; item < kQuad; ++item) {
        term.items[item] = take_term<T>(rest.items[item]);
      }
      store_quad_of<T>(to, place, term, number);
    }
  } else {
    store_quad(to, place, rest);
  }
}

/// dz = grad * activation'(z). It may lie where z does.
template <class T>
void differentiate(const Call& call, Activation activation, Matrix z, Matrix grad, Matrix dz) {
  using Real = SumOf<T>;
  for_each_quad(call, dz, [=] __device__(Place place) {
    const Quad<Real> sums = load_quad_of<Real, Real>(z, place);
    Quad<Real> values = load_quad<Real>(grad, place);
    OARLOCK_UNROLL
    for (int item = 0; item < kQuad; ++item) {
      values.items[item] = through(activation, sums.items[item], values.items[item]);
    }
    store_terms<T>(dz, place, values);
  });
}

/// The floats that a weight of integers stands for.
template <class Real>
void unpack(const Call& call, Matrix integers, const double* scales, bool has_blocks,
            Matrix floats) {
  for_each_quad(call, floats, [=] __device__(Place place) {
    const Quad<int32_t> values = load_integers(integers, place);
    Quad<Real> scaled{};
    OARLOCK_UNROLL
    for (int item = 0; item < kQuad; ++item) {
      const int64_t column = place.column + item;
      if (column >= integers.columns) continue;
      const int32_t value = values.items[item];
      const int64_t own_block = (1 + place.row / kBlockValues) * integers.columns + column;
      scaled.items[item] = has_blocks ? block_value<Real>(value, scales[own_block], scales[column])
                                      : static_cast<Real>(dequantized(value, scales[column]));
    }
    store_quad(floats, place, scaled);
  });
}

template <class Real>
void fill_with_ones(const Call& call, Matrix matrix) {
  for_each_quad(call, matrix, [=] __device__(Place place) {
    store_quad(matrix, place, Quad<Real>{{1, 1, 1, 1}});
  });
}

}  // namespace oarlock::gpu::linear
