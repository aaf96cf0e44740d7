// Writing what a reference has worked out in double.
#pragma once

#include <span>

#include "core/call.h"
#include "core/floats.h"
#include "core/layout.h"

namespace oarlock {

/// `numbers` are row-major. It does nothing if the call has no such output.
inline void write_rounded(Call& call, const char* output, std::span<const double> numbers) {
  if (!call.has(output)) return;
  const MutableTensorView to = call.output(output);
  for (int64_t flat = 0; flat < std::ssize(numbers); ++flat) {
    const int64_t place = offset_of(flat, to.shape(), to.strides());
    write_float(to.bytes() + place * to.dtype().bytes(), to.dtype(), numbers[flat]);
  }
}

}  // namespace oarlock
