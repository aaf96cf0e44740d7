# The GPU plug-in's own sources, compiled for the CPU against this folder's headers.
find_library(OARLOCK_BOOST_CONTEXT boost_context)
find_path(OARLOCK_BOOST_HEADERS boost/context/detail/fcontext.hpp)
if(NOT OARLOCK_BOOST_CONTEXT OR NOT OARLOCK_BOOST_HEADERS)
  set(reason "The GPU emulator needs the library and the headers of Boost.Context, as in Debian's libboost-context-dev")
  if("$ENV{OARLOCK_TEST_EVERYTHING}" STREQUAL "1")
    message(FATAL_ERROR "${reason}")
  endif()
  message(WARNING "${reason}. Its tests will be skipped.")
  add_custom_target(emulators)
  return()
endif()

set(sources ${OARLOCK_GPU_SOURCES} device_memory.cc machine.cc warpgroup_ptx.cc)
set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)

function(set_emulator_options target)
  oarlock_set_options(${target})
  target_include_directories(${target} PRIVATE .)
  target_include_directories(${target} SYSTEM PRIVATE ${OARLOCK_BOOST_HEADERS})
  target_compile_definitions(${target} PRIVATE OARLOCK_GPU_EMULATED ${ARGN})
  # A misaligned access stops a GPU too.
  target_compile_options(${target} PRIVATE -O1 -fno-strict-aliasing -fsanitize=alignment
                         -fsanitize-undefined-trap-on-error)
  target_link_libraries(${target} PRIVATE ${OARLOCK_BOOST_CONTEXT})
  set_target_properties(${target} PROPERTIES PREFIX "" UNITY_BUILD_BATCH_SIZE 1)
endfunction()

function(add_emulated name)
  add_library(${name} MODULE ${sources})
  set_emulator_options(${name} ${ARGN})
endfunction()

# For the linters, one is enough.
if(CMAKE_EXPORT_COMPILE_COMMANDS)
  add_emulated(emulated_sm90 OARLOCK_WITH_CUDA __CUDA_ARCH_FEAT_SM90_ALL)
  return()
endif()
add_emulated(emulated_sm80 OARLOCK_WITH_CUDA)
add_emulated(emulated_gfx90a OARLOCK_WITH_HIP __gfx90a__ __AMDGCN_WAVEFRONT_SIZE=64)
add_emulated(emulated_gfx1030 OARLOCK_WITH_HIP __gfx1030__ __AMDGCN_WAVEFRONT_SIZE=32)

# Attention and top_keys alone, which is all that differs on Hopper.
list(FILTER sources EXCLUDE REGEX "gpu/(elementwise/|factors/|gather/|inverse/|linear/|plugin)")
list(APPEND sources attention_plugin.cc)
add_emulated(emulated_sm90 OARLOCK_WITH_CUDA __CUDA_ARCH_FEAT_SM90_ALL)

# The same, without the barrier between copying a chunk and reading it.
set(header backends/gpu/attention/panel_path.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/${header})
file(READ ${PROJECT_SOURCE_DIR}/src/${header} code)
string(REPLACE "finish_copies();\n    __syncthreads();" "finish_copies();" code "${code}")
file(CONFIGURE OUTPUT without_barrier/${header} CONTENT "${code}" @ONLY)
add_emulated(without_barrier OARLOCK_WITH_CUDA)
target_include_directories(without_barrier BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/without_barrier)

add_custom_target(emulators DEPENDS emulated_sm80 emulated_sm90 emulated_gfx90a emulated_gfx1030
                  without_barrier)
