// From a product's sums to its outputs: digits, scales, bias and the activation.
#pragma once

#include <concepts>
#include <cstdint>

#include "backends/gpu/linear/activations.h"
#include "backends/gpu/product/tiles.h"
#include "core/weight/scales.h"

namespace oarlock::gpu::linear {

/// For each row of x, or each column of w, in an integer mode.
struct Scaling {
  const double* scales = nullptr;
  /// In int16 alone: what the line adds to each of its sums, to make up for its digits' offset.
  const int64_t* corrections = nullptr;
};

/// What becomes of a product's sums: y = activation(alpha * sums + bias).
struct Result {
  Matrix y;
  double alpha = 1;
  /// One row, which is empty if there is no bias.
  Matrix bias{};
  Activation activation = Activation::kNone;

  /// In an integer mode, each row of y is this many rows of the sums, and each column likewise.
  int digits = 1;
  Scaling rows{};
  Scaling columns{};
};

/// Some rows of one tile's sums, in shared memory.
template <class Sum>
struct Band {
  /// The padding puts the rows that a warp writes at once in different banks.
  static constexpr int kStride = kTileColumns + 8;
  static constexpr int kRowBytes = kStride * sizeof(Sum);
  static constexpr int kQuadsInRow = kTileColumns / kQuad;

  [[nodiscard]] OARLOCK_DEVICE Sum& at(int row, int column) const {
    return shared_memory<Sum>()[row * kStride + column];
  }
  [[nodiscard]] OARLOCK_DEVICE Quad<Sum>& quad(int row, int column) const {
    return *reinterpret_cast<Quad<Sum>*>(&at(row, column));
  }

  /// Among all the product's sums.
  Place corner;
  int rows;
};

/// An integer of up to 60 bits, which is all that one or two digits can come to.
template <int kDigits>
struct ExactSum {
  OARLOCK_DEVICE void add(int64_t value, int shift) { sum += value * (int64_t{1} << shift); }
  [[nodiscard]] OARLOCK_DEVICE double rounded() const { return static_cast<double>(sum); }

  int64_t sum = 0;
};

/// Four digits need 90 bits. It is high * 2^40 + low, and neither part outgrows a double.
template <>
struct ExactSum<4> {
  static constexpr int kLowBits = 40;

  OARLOCK_DEVICE void add(int64_t value, int shift) {
    if (shift >= kLowBits) {
      high += value * (int64_t{1} << (shift - kLowBits));
    } else {
      high += value >> (kLowBits - shift);
      low += (value & ((int64_t{1} << (kLowBits - shift)) - 1)) << shift;
    }
  }
  [[nodiscard]] OARLOCK_DEVICE double rounded() const {
    return static_cast<double>(high) * 0x1p40 + static_cast<double>(low);
  }

  int64_t high = 0;
  int64_t low = 0;
};

template <class Real>
OARLOCK_DEVICE void activate_and_store(const Result& result, Place place, Quad<Real> z) {
  activate(result.activation, z.items);
  store_quad(result.y, place, z);
}

template <std::floating_point Real>
OARLOCK_DEVICE void write_results(const Result& result, const Band<Real>& band) {
  constexpr int kQuads = Band<Real>::kQuadsInRow;
  const int own_column = thread_index() % kQuads * kQuad;
  const int64_t column = band.corner.column + own_column;
  if (column >= result.y.columns) return;
  const auto alpha = static_cast<Real>(result.alpha);
  const bool fits = fits_in<Real>(result.alpha);
  const Quad<Real> bias = load_quad<Real>(result.bias, {0, column});
  for (int row = thread_index() / kQuads; row < band.rows; row += thread_count() / kQuads) {
    Quad<Real> z = band.quad(row, own_column);
    OARLOCK_UNROLL
    for (int item = 0; item < kQuad; ++item) {
      z.items[item] = fits ? multiply_add(z.items[item], alpha, bias.items[item])
                           : static_cast<Real>(z.items[item] * result.alpha + bias.items[item]);
    }
    activate_and_store(result, {band.corner.row + row, column}, z);
  }
}

/// Puts the digits' products together, and rounds once. `place` is the quad's in y.
template <int kDigits, class Integer>
OARLOCK_DEVICE Quad<double> exact_sums(const Result& result, const Band<Integer>& band, int own_row,
                                       int own_column, Place place) {
  ExactSum<kDigits> sums[kQuad];
  OARLOCK_UNROLL
  for (int digit = 0; digit < kDigits; ++digit) {
    OARLOCK_UNROLL
    for (int first = 0; first < kDigits * kQuad; first += kQuad) {
      const Quad<Integer> quad = band.quad(own_row * kDigits + digit, own_column * kDigits + first);
      OARLOCK_UNROLL
      for (int item = first; item < first + kQuad; ++item) {
        sums[item / kDigits].add(quad.items[item - first], 8 * (digit + item % kDigits));
      }
    }
  }
  Quad<double> rounded;
  OARLOCK_UNROLL
  for (int item = 0; item < kQuad; ++item) {
    if (kDigits == 2 && place.column + item < result.y.columns) {
      sums[item].add(
          result.rows.corrections[place.row] + result.columns.corrections[place.column + item], 0);
    }
    rounded.items[item] = sums[item].rounded();
  }
  return rounded;
}

/// Rare, so it is kept out of the kernels' registers.
inline __device__ __noinline__ double rescale_extremes(double sum, double alpha, double row_scale,
                                                       double column_scale, double bias) {
  return rescaled(sum, alpha, row_scale, column_scale, bias);
}

/// Steps 4 and 5 of the integer modes in docs/linear.md.
template <std::integral Integer>
OARLOCK_DEVICE void write_results(const Result& result, const Band<Integer>& band) {
  const int digits = result.digits;
  const int doublings = digits / 2;
  const int quads = Band<Integer>::kQuadsInRow >> doublings;
  const int own_column = thread_index() % quads * kQuad;
  const int64_t column = (band.corner.column >> doublings) + own_column;
  if (column >= result.y.columns) return;
  const Quad<double> bias = load_quad<double>(result.bias, {0, column});
  const Quad<double> scales = load_pack<double, kQuad>(result.columns.scales + column,
                                                       at_most(kQuad, result.y.columns - column));

  bool are_moderate = is_moderate(result.alpha);
  OARLOCK_UNROLL
  for (const double scale : scales.items) {
    are_moderate = are_moderate && is_moderate(scale);
  }

  const Strided<int> rows{thread_index() / quads, band.rows >> doublings, thread_count() / quads};
  for (const int row : rows) {
    const Place place{(band.corner.row >> doublings) + row, column};
    const double row_scale = result.rows.scales[place.row];
    const bool is_plain = are_moderate && is_moderate(row_scale);
    Quad<double> z = digits == 1   ? exact_sums<1>(result, band, row, own_column, place)
                     : digits == 2 ? exact_sums<2>(result, band, row, own_column, place)
                                   : exact_sums<4>(result, band, row, own_column, place);
    Quad<float> narrowed;
    OARLOCK_UNROLL
    for (int item = 0; item < kQuad; ++item) {
      z.items[item] = is_plain ? z.items[item] * (result.alpha * row_scale * scales.items[item]) +
                                     bias.items[item]
                               : rescale_extremes(z.items[item], result.alpha, row_scale,
                                                  scales.items[item], bias.items[item]);
      narrowed.items[item] = static_cast<float>(z.items[item]);
    }
    if (result.y.holds<double>()) {
      activate_and_store(result, place, z);
    } else {
      activate_and_store(result, place, narrowed);
    }
  }
}

}  // namespace oarlock::gpu::linear
