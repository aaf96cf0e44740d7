# What every target of ours is compiled with. None of it reaches the library's users.
function(oarlock_set_options target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  # Kernels ask for each fused multiply-add by name, so that their bits are not the optimiser's choice.
  if(MSVC)
    target_compile_options(${target} PRIVATE /W3 /clang:-ffp-contract=off)
  else()
    target_compile_options(${target} PRIVATE -Wall -Wextra -ffp-contract=off)
  endif()
  # A project that adds our sources may have no build type, where nothing would be optimised.
  target_compile_options(${target} PRIVATE $<$<CONFIG:>:-O2>)
  if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC spills vectors as if the stack were aligned for them, which on Windows it is not.
    target_compile_options(${target} PRIVATE -Wa,-muse-unaligned-vector-move)
  endif()
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # Merged sources look like headers, where a type of an unnamed namespace would be a mistake.
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wno-subobject-linkage>)
  endif()
  # Not by default, since the next compiler will warn of something new.
  if("$ENV{OARLOCK_WARNINGS_AS_ERRORS}")
    target_compile_options(${target} PRIVATE -Werror)
  endif()
endfunction()

# For many small sources, which spend most of their time on the same standard headers.
function(oarlock_merge_sources target)
  if(NOT DEFINED CMAKE_UNITY_BUILD)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON)
  endif()
endfunction()
