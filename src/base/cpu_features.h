// Which builds of the kernels this CPU can run.
#pragma once

#include <string_view>
#include <vector>

namespace oarlock {

/// The instruction sets that the CPU has and OARLOCK_ISA allows, best first. Never empty.
const std::vector<std::string_view>& usable_instruction_sets();

}  // namespace oarlock
