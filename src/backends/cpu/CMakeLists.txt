target_sources(oarlock PRIVATE
  backends.cc
  attention/group_planner.cc
  attention/key_union.cc
  attention/plan.cc
  attention/schedule.cc)

# These are compiled once for each instruction set: see target.h.
set(kernel_sources
  kernels.cc
  attention/backward.cc
  attention/forward.cc)

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" OARLOCK_ON_X86_64)
check_cxx_symbol_exists(__aarch64__ "" OARLOCK_ON_ARM64)
set(instruction_sets baseline)
if(OARLOCK_ON_X86_64)
  list(APPEND instruction_sets avx2 avx512)
elseif(OARLOCK_ON_ARM64)
  list(APPEND instruction_sets neon)
endif()

foreach(name IN LISTS instruction_sets)
  string(TOUPPER ${name} macro)
  add_library(oarlock_${name} OBJECT ${kernel_sources})
  oarlock_set_options(oarlock_${name})
  target_compile_definitions(oarlock_${name} PRIVATE
    OARLOCK_TARGET_${macro} $<TARGET_PROPERTY:oarlock,COMPILE_DEFINITIONS>)
  target_sources(oarlock PRIVATE $<TARGET_OBJECTS:oarlock_${name}>)
endforeach()
