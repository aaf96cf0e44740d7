include(CheckCXXSymbolExists)

check_cxx_symbol_exists(__x86_64__ "" OARLOCK_ON_X86_64)
check_cxx_symbol_exists(__aarch64__ "" OARLOCK_ON_ARM64)
set(oarlock_instruction_sets baseline)
if(OARLOCK_ON_X86_64)
  list(APPEND oarlock_instruction_sets avx2 avx512)
  set(oarlock_dot_product_sets avxvnni avx512vnni)
elseif(OARLOCK_ON_ARM64)
  list(APPEND oarlock_instruction_sets neon)
  set(oarlock_dot_product_sets neondot)
endif()

# Compiles the sources into `target` once for each of `sets`: see src/backends/cpu/target.h.
function(oarlock_add_simd_sources target sets)
  foreach(name IN LISTS sets)
    string(TOUPPER ${name} macro)
    add_library(${target}_${name} OBJECT ${ARGN})
    oarlock_set_options(${target}_${name})
    target_compile_definitions(${target}_${name} PRIVATE OARLOCK_TARGET_${macro})
    # Kernels export nothing, so a DLL can have the static library's. Elsewhere, declarations must
    # agree on what is visible.
    if(BUILD_SHARED_LIBS AND NOT WIN32)
      target_compile_definitions(${target}_${name} PRIVATE OARLOCK_SHARED)
    endif()
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:${target}_${name}>)
  endforeach()
endfunction()
