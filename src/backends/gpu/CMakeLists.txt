# The plug-in oarlock_cuda or oarlock_hip. Its sources are listed in any case, for the emulator.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc *.cu)
set(OARLOCK_GPU_SOURCES ${sources} PARENT_SCOPE)

if(NOT OARLOCK_BUILD_GPU)
  return()
endif()

find_package(CUDAToolkit 12 QUIET)
find_program(OARLOCK_HIPCC hipcc HINTS ENV ROCM_PATH /opt/rocm PATH_SUFFIXES bin)
get_filename_component(hip_bin "${OARLOCK_HIPCC}" DIRECTORY)
find_library(OARLOCK_HIP_RUNTIME amdhip64 HINTS "${hip_bin}/../lib")

set(cuda_compiler ${CUDAToolkit_NVCC_EXECUTABLE})
set(hip_compiler ${OARLOCK_HIPCC})
# As on the CPU, kernels ask for each fused multiply-add by name.
_oarlock_choose_chips(cuda_flags cuda "${cuda_compiler}" 80 90)
list(APPEND cuda_flags -fmad=false --extended-lambda)
_oarlock_choose_chips(hip_flags hip "${hip_compiler}" gfx90a gfx1030)
list(APPEND hip_flags -ffp-contract=off)

# A toolkit may be too old, lack a part, or refuse the host's compiler. The result is empty if not.
function(find_trouble result vendor)
  if(vendor STREQUAL "hip" AND OARLOCK_HIPCC AND OARLOCK_HIP_RUNTIME)
    set(runtime "${OARLOCK_HIP_RUNTIME}")
  elseif(vendor STREQUAL "cuda" AND CUDAToolkit_FOUND AND TARGET CUDA::cudart_static)
    set(runtime CUDA::cudart_static)
  else()
    set(${result} "its compiler or its runtime library is missing, or too old" PARENT_SCOPE)
    return()
  endif()

  set(trial ${CMAKE_CURRENT_BINARY_DIR}/trial)
  string(TOUPPER ${vendor} macro)
  execute_process(
    COMMAND ${OARLOCK_GPU_LAUNCHER} "${${vendor}_compiler}" -std=c++20 ${OARLOCK_GPU_FLAGS}
            ${${vendor}_flags} -DOARLOCK_WITH_${macro}
            -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src
            -c ${CMAKE_CURRENT_SOURCE_DIR}/queue.cu -o ${trial}.o
    RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
  if(NOT status EQUAL 0)
    set(${result} "its compiler gives ${status}: ${output}" PARENT_SCOPE)
    return()
  endif()

  file(WRITE ${trial}.cc "extern \"C\" int ${vendor}GetLastError();\n"
                         "int main() { return ${vendor}GetLastError(); }\n")
  try_compile(OARLOCK_GPU_RUNTIME_LINKS ${trial} ${trial}.cc LINK_LIBRARIES ${runtime}
              OUTPUT_VARIABLE output)
  if(OARLOCK_GPU_RUNTIME_LINKS)
    set(${result} "" PARENT_SCOPE)
  else()
    set(${result} "its runtime library does not link: ${output}" PARENT_SCOPE)
  endif()
endfunction()

if(OARLOCK_GPU STREQUAL "")
  set(OARLOCK_GPU cuda)
  if(OARLOCK_HIPCC AND NOT (CUDAToolkit_FOUND AND TARGET CUDA::cudart_static))
    set(OARLOCK_GPU hip)
  endif()
endif()

if(OARLOCK_BUILD_GPU STREQUAL "AUTO")
  find_trouble(trouble ${OARLOCK_GPU})
  if(NOT trouble STREQUAL "")
    message(STATUS "No GPU plug-in is built, as ${OARLOCK_GPU} does not work: ${trouble}")
    return()
  endif()
endif()
list(APPEND OARLOCK_GPU_FLAGS ${${OARLOCK_GPU}_flags})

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
