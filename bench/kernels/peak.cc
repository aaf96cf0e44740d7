// The most multiply-adds that an instruction set can do: nothing else, and all in registers.
#include "backends/cpu/simd.h"

OARLOCK_BEGIN_TARGET

/// Returns how many floating-point operations it did.
double multiply_add_at_peak() {
  constexpr int kRounds = 200'000;
  constexpr int kChains = kRegisters >= 32 ? 16 : 12;
  static volatile float unknown = 0.5F;
  const Floats factor = splat<float>(unknown);
  Floats chains[kChains];
  OARLOCK_UNROLL
  for (Floats& chain : chains) {
    chain = splat<float>(unknown);
  }
  for (int round = 0; round < kRounds; ++round) {
    OARLOCK_UNROLL
    for (Floats& chain : chains) {
      chain = multiply_add(chain, factor, factor);
    }
  }
  Floats total{};
  OARLOCK_UNROLL
  for (const Floats& chain : chains) {
    total += chain;
  }
  [[maybe_unused]] const volatile Floats used = total;
  return 2.0 * kRounds * kChains * kLanes<float>;
}

OARLOCK_END_TARGET
