// The list of tuned kernels. Like them, it is compiled once for each instruction set.
#include "backends/cpu/target.h"
#include "backends/listing.h"

namespace oarlock {
struct Backend;
}

namespace oarlock::cpu::OARLOCK_TARGET {

void add_all(Backend& backend) {
#if !defined(OARLOCK_EXTENDS)
  OARLOCK_ADD(attention_forward, backend);
  OARLOCK_ADD(attention_backward, backend);
  OARLOCK_ADD(top_keys, backend);
  OARLOCK_ADD(elementwise_kernels, backend);
  OARLOCK_ADD(gather_kernels, backend);
  OARLOCK_ADD(inverse_kernels, backend);
  OARLOCK_ADD(factor_kernels, backend);
#endif
#if defined(OARLOCK_FLOAT_SET)
  OARLOCK_ADD(bfloat16_attention, backend);
#endif
  OARLOCK_ADD(linear_kernels, backend);
}

}  // namespace oarlock::cpu::OARLOCK_TARGET
