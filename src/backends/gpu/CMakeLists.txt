# The plug-in oarlock_cuda or oarlock_hip. Its sources are listed in any case, for the emulator.
set(sources
  driver.cu
  plugin.cc
  queue.cu
  attention/attention.cu
  attention/intervals.cc
  attention/plan.cc
  elementwise/kernels.cu
  inverse/operators.cu
  linear/linear.cu)
list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
set(OARLOCK_GPU_SOURCES ${sources} PARENT_SCOPE)

set(OARLOCK_GPU_ARCHITECTURES "$ENV{OARLOCK_GPU_ARCHITECTURES}" CACHE STRING
    "The chips to build for, such as 86;120 or gfx1100")
if(NOT OARLOCK_BUILD_GPU)
  return()
endif()

find_package(CUDAToolkit 12 QUIET)
find_program(OARLOCK_HIPCC hipcc HINTS ENV ROCM_PATH /opt/rocm PATH_SUFFIXES bin)
if(OARLOCK_GPU STREQUAL "")
  set(OARLOCK_GPU cuda)
  if(OARLOCK_HIPCC AND NOT CUDAToolkit_FOUND)
    set(OARLOCK_GPU hip)
  endif()
endif()

string(REGEX MATCHALL "[^;, ]+" chips "${OARLOCK_GPU_ARCHITECTURES}")
# As on the CPU, kernels ask for each fused multiply-add by name.
if(OARLOCK_GPU STREQUAL "hip")
  set(compiler ${OARLOCK_HIPCC})
  if(NOT chips)
    set(chips gfx90a gfx1030)
  endif()
  list(TRANSFORM chips PREPEND --offload-arch= OUTPUT_VARIABLE flags)
  list(APPEND flags -ffp-contract=off)
else()
  set(compiler ${CUDAToolkit_NVCC_EXECUTABLE})
  if(NOT chips)
    set(chips 80 90)
  endif()
  list(TRANSFORM chips REPLACE "(.+)" "-gencode=arch=compute_\\1,code=sm_\\1" OUTPUT_VARIABLE flags)
  # The driver compiles this for later chips.
  list(GET chips -1 newest)
  list(APPEND flags -gencode=arch=compute_${newest},code=compute_${newest} -fmad=false)
endif()
list(APPEND OARLOCK_GPU_FLAGS ${flags})

if(OARLOCK_BUILD_GPU STREQUAL "AUTO")
  # A toolkit may be too old, or refuse the host's compiler.
  string(TOUPPER ${OARLOCK_GPU} vendor)
  execute_process(
    COMMAND ${OARLOCK_GPU_LAUNCHER} "${compiler}" -std=c++20 ${OARLOCK_GPU_FLAGS}
            -DOARLOCK_WITH_${vendor} -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src
            -c ${CMAKE_CURRENT_SOURCE_DIR}/queue.cu -o ${CMAKE_CURRENT_BINARY_DIR}/trial.o
    RESULT_VARIABLE status OUTPUT_QUIET ERROR_VARIABLE complaint)
  if(NOT status EQUAL 0)
    message(STATUS "No GPU plug-in is built, as no toolkit works: ${status} ${complaint}")
    return()
  endif()
endif()

set(plugin oarlock_${OARLOCK_GPU})
oarlock_add_extension(${plugin} ${sources})
oarlock_set_options(${plugin})
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # The second keeps CUDA's static runtime from standing in for a framework's.
  target_link_options(${plugin} PRIVATE LINKER:--no-undefined LINKER:--exclude-libs=ALL)
endif()
if(OARLOCK_BUILD_PYTHON)
  install(TARGETS ${plugin} LIBRARY DESTINATION oarlock)
else()
  install(TARGETS ${plugin} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/oarlock)
endif()
