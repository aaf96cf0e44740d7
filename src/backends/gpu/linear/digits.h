// The integer modes' operands. An integer is one, two or four signed bytes, its digits in base 256,
// and each digit of a line is a line of its own. So one exact product of bytes serves every mode.
//
// A block takes a line, and has as many warps as the line can use.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/gpu/linear/operands.h"
#include "backends/gpu/linear/results.h"
#include "backends/gpu/threads.h"
#include "core/weight/modes.h"
#include "core/weight/scales.h"

namespace oarlock::gpu::linear {

/// The rows of x, or the columns of w.
struct Digits {
  /// Row `line * count + digit` holds that digit of that line, from the lowest.
  Matrix bytes;
  int count;
  Scaling scaling;
};

inline constexpr int kMaxLineThreads = 512;

// Two signed digits reach only 32639, so int16 stores q - 128. Since the product of two such is
// q r - 128 (q - 64) - 128 (r - 64), each line can make up for its own share.
inline constexpr int kInt16Offset = 128;

struct Target {
  Matrix bytes;
  int digits;
  int64_t* corrections;
};

/// `integers_at(column)` gives a quad of the line, with zeros beyond its end.
template <class Integers>
OARLOCK_DEVICE void write_digits(const Target& target, int64_t line, Integers integers_at) {
  // Adding this carries into the next digit wherever a byte would read as negative.
  constexpr uint32_t kSignBits = 0x80808080;
  const int offset = target.digits == 2 ? kInt16Offset : 0;
  int64_t correction = 0;
  for (const int64_t quad : share_of_block(target.bytes.columns / kQuad)) {
    const Quad<int32_t> integers = integers_at(quad * kQuad);
    for (int digit = 0; digit < target.digits; ++digit) {
      uint32_t word = 0;
      OARLOCK_UNROLL
      for (int item = 0; item < kQuad; ++item) {
        const auto stored = static_cast<uint32_t>(integers.items[item] - offset);
        word |= (((stored + kSignBits) ^ kSignBits) >> 8 * digit & 0xff) << 8 * item;
      }
      int8_t* to = target.bytes.at<int8_t>(line * target.digits + digit, quad * kQuad);
      *reinterpret_cast<uint32_t*>(to) = word;
    }
    OARLOCK_UNROLL
    for (const int32_t integer : integers.items) {
      correction += int64_t{offset} * (integer - offset / 2);
    }
  }
  if (offset == 0) return;
  correction = reduce_block(correction, [](int64_t one, int64_t other) { return one + other; });
  if (thread_index() == 0) target.corrections[line] = correction;
}

/// The largest magnitude, or infinity if any value is not finite.
template <class Real>
OARLOCK_DEVICE Real top_of(const Matrix& lines, int64_t line) {
  Real top = 0;
  for (const int64_t quad : share_of_block(ceil_div(lines.columns, kQuad))) {
    const Quad<Real> values = load_quad<Real>(lines, {line, quad * kQuad});
    OARLOCK_UNROLL
    for (const Real value : values.items) {
      top = larger(top, is_finite(value) ? larger(value, -value) : infinity<Real>());
    }
  }
  return largest_of_block(top);
}

template <class Real>
OARLOCK_DEVICE Quad<int32_t> round_quad(const Matrix& lines, Place place, Real top, int32_t level) {
  const Quad<Real> values = load_quad<Real>(lines, place);
  Quad<int32_t> integers;
  OARLOCK_UNROLL
  for (int item = 0; item < kQuad; ++item) {
    const Real scaled = values.items[item] / top * static_cast<Real>(level);
    integers.items[item] = static_cast<int32_t>(std::rint(scaled));
  }
  return integers;
}

/// As oarlock::int16_level, with a warp to measure each block of the line.
template <class Real>
OARLOCK_DEVICE int32_t find_int16_level(const Matrix& lines, int64_t line, Real top,
                                        int32_t highest) {
  constexpr double kRounding = 8;
  constexpr double kRoom = (kInt16BlockNorm - kRounding - 1) * kInt16TrialLevel;
  const Strided<int64_t> blocks{warp_index(), ceil_div(lines.columns, kInt16Block),
                                thread_count() / kWarp};
  int32_t most = 0;
  for (const int64_t block : blocks) {
    int32_t squares = 0;
    for (int k = lane_index() * kQuad; k < kInt16Block; k += kWarp * kQuad) {
      const auto trial = round_quad(lines, {line, block * kInt16Block + k}, top, kInt16TrialLevel);
      OARLOCK_UNROLL
      for (const int32_t integer : trial.items) {
        squares += integer * integer;
      }
    }
    most = larger(most, sum_lanes(squares));
  }
  const double level = kRoom / (sqrt(static_cast<double>(largest_of_block(most))) + kRounding);
  return static_cast<int32_t>(smaller<double>(level, highest));
}

template <class Real>
__global__ void __launch_bounds__(kMaxLineThreads, 1)
    round_lines(Matrix lines, int32_t highest, Target target, double* scales) {
  for (const int64_t line : items_of_block(lines.rows)) {
    Real top = top_of<Real>(lines, line);
    const bool has_values = top > 0 && is_finite(top);
    const int32_t level =
        has_values && target.digits == 2 ? find_int16_level(lines, line, top, highest) : highest;
    if (has_values && std::is_same_v<Real, double>)
      top = static_cast<Real>(top_for_level(top, level));
    write_digits(target, line, [&](int64_t column) {
      return has_values ? round_quad(lines, {line, column}, top, level) : Quad<int32_t>{};
    });
    if (thread_index() == 0) {
      scales[line] = is_finite(top) ? static_cast<double>(top) / level : not_a_number<double>();
    }
  }
}

static __global__ void __launch_bounds__(kMaxLineThreads, 1)
    split_lines(Matrix integers, Target target) {
  for (const int64_t line : items_of_block(integers.rows)) {
    write_digits(target, line, [&](int64_t column) {
      return load_integers(integers, {line, column});
    });
  }
}

inline Target target_for(const Call& call, const Matrix& lines, int digits) {
  return {new_matrix(call, dtype_of<int8_t>(), lines.rows * digits, lines.columns), digits,
          digits == 2 ? call.room<int64_t>(lines.rows) : nullptr};
}

inline Grid grid_for(const Matrix& lines, const Chip& chip) {
  constexpr int64_t kValuesOfThread = 8;
  const int64_t warps = std::clamp<int64_t>(ceil_div(lines.columns, kValuesOfThread * chip.warp), 1,
                                            kMaxLineThreads / chip.warp);
  return {lines.rows, static_cast<int>(warps) * chip.warp,
          static_cast<int>(warps * sizeof(int64_t))};
}

/// Rounds each row of `lines`, by steps 1 to 3 of docs/linear.md.
inline Digits round_to_digits(const Call& call, const Matrix& lines, Compute compute) {
  // Each line is read up to three times, which must not be across the grain.
  const Matrix along = lines.column_stride == 1 ? lines : with_packs(call, lines, lines.dtype);
  const Target target = target_for(call, lines, value_type(compute, {}).bits / 8);
  auto* scales = call.room<double>(lines.rows);
  const bool in_double = is_32_bit(compute) || lines.dtype == kFloat64;
  call.launch(in_double ? round_lines<double> : round_lines<float>, grid_for(lines, call.chip()),
              along, largest_value(compute), target, scales);
  return {target.bytes, target.digits, {scales, target.corrections}};
}

/// For rows that are rounded already, and whose scales the caller has.
inline Digits split_into_digits(const Call& call, const Matrix& integers) {
  const Target target = target_for(call, integers, integers.dtype.bits / 8);
  call.launch(split_lines, grid_for(integers, call.chip()), integers, target);
  return {target.bytes, target.digits, {nullptr, target.corrections}};
}

}  // namespace oarlock::gpu::linear
