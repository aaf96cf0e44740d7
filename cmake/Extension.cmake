# oarlock_add_extension(<name> <source>...) makes the MODULE library <name>.so, or <name>.dll, for
# load_library. Its .cu sources go to nvcc or, if OARLOCK_GPU is hip, to hipcc. They get the target's
# definitions and include directories, and OARLOCK_GPU_FLAGS.
set(OARLOCK_GPU "$ENV{OARLOCK_GPU}" CACHE STRING "What builds an extension's .cu files: cuda or hip")
set(OARLOCK_GPU_FLAGS "" CACHE STRING "A list of more flags for nvcc or hipcc")
set(OARLOCK_GPU_LAUNCHER "$ENV{OARLOCK_GPU_LAUNCHER}" CACHE STRING "What runs those, such as ccache")

function(_oarlock_use_headers folder)
  set_property(GLOBAL PROPERTY OARLOCK_EXTENSION_HEADERS "${folder}")
endfunction()

function(oarlock_add_extension name)
  set(sources ${ARGN})
  set(gpu_sources ${ARGN})
  list(FILTER sources EXCLUDE REGEX "\\.cu$")
  list(FILTER gpu_sources INCLUDE REGEX "\\.cu$")
  get_property(languages GLOBAL PROPERTY ENABLED_LANGUAGES)
  if(sources MATCHES "\\.c(;|$)" AND NOT "C" IN_LIST languages)
    message(FATAL_ERROR "oarlock_add_extension: ${name} has a .c source, so project() must enable C")
  endif()

  add_library(${name} MODULE ${sources})
  get_property(headers GLOBAL PROPERTY OARLOCK_EXTENSION_HEADERS)
  target_include_directories(${name} PRIVATE "${headers}")
  if("CXX" IN_LIST languages)
    target_compile_features(${name} PRIVATE cxx_std_20)
  endif()
  set_target_properties(${name} PROPERTIES PREFIX "" C_VISIBILITY_PRESET hidden
                        CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  # It changes no result, and lets GCC vectorise a loop that has a condition, as Clang does.
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fno-trapping-math>)
  if(MINGW)
    # GCC spills vectors as if the stack were aligned for them, which on Windows it is not.
    target_compile_options(${name} PRIVATE
                           $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wa,-muse-unaligned-vector-move>)
    target_link_options(${name} PRIVATE -static)
  endif()
  if(gpu_sources)
    _oarlock_add_gpu_sources(${name} ${gpu_sources})
  endif()
endfunction()

# By commands of our own, as CMake's CUDA lacks C++20 before 3.25.2, and its HIP refuses hipcc.
function(_oarlock_add_gpu_sources name)
  if(OARLOCK_GPU STREQUAL "hip")
    find_program(OARLOCK_HIPCC hipcc HINTS ENV ROCM_PATH /opt/rocm PATH_SUFFIXES bin REQUIRED)
    get_filename_component(bin "${OARLOCK_HIPCC}" DIRECTORY)
    find_library(OARLOCK_HIP_RUNTIME amdhip64 HINTS "${bin}/../lib" REQUIRED)
    set(command "${OARLOCK_HIPCC}" -fPIC -fvisibility=hidden)
    target_compile_definitions(${name} PRIVATE OARLOCK_WITH_HIP)
    target_include_directories(${name} SYSTEM PRIVATE "${bin}/../include")
    target_link_libraries(${name} PRIVATE "${OARLOCK_HIP_RUNTIME}")
  elseif(OARLOCK_GPU STREQUAL "cuda" OR OARLOCK_GPU STREQUAL "")
    find_package(CUDAToolkit REQUIRED)
    set(command "${CUDAToolkit_NVCC_EXECUTABLE}")
    if(WIN32)
      list(APPEND command -Xcompiler=/MD)
    else()
      list(APPEND command -Xcompiler=-fPIC,-fvisibility=hidden)
    endif()
    target_compile_definitions(${name} PRIVATE OARLOCK_WITH_CUDA)
    # Linked statically, it loads where there is no driver.
    target_link_libraries(${name} PRIVATE CUDA::cudart_static)
  else()
    message(FATAL_ERROR "oarlock_add_extension: OARLOCK_GPU is ${OARLOCK_GPU}, but must be cuda or hip")
  endif()

  set(folders "$<FILTER:$<TARGET_PROPERTY:${name},INCLUDE_DIRECTORIES>,EXCLUDE,^/usr/(bin/\\.\\./)?include$>")
  foreach(source IN LISTS ARGN)
    get_filename_component(source "${source}" ABSOLUTE)
    if("${source}${CMAKE_CURRENT_BINARY_DIR}" MATCHES "[$`\"]")
      message(FATAL_ERROR "oarlock_add_extension: ${source} and the build folder must have no $, ` "
                          "or \" in their paths, since the compiler hands those to a shell")
    endif()
    string(SHA1 tag "${source}")
    set(object "${CMAKE_CURRENT_BINARY_DIR}/${name}.${tag}${CMAKE_CXX_OUTPUT_EXTENSION}")
    add_custom_command(OUTPUT "${object}" DEPENDS "${source}" DEPFILE "${object}.d"
      COMMAND ${OARLOCK_GPU_LAUNCHER} ${command} -std=c++20 -O3 ${OARLOCK_GPU_FLAGS} "-I$<JOIN:${folders},;-I>"
              "-D$<JOIN:$<TARGET_PROPERTY:${name},COMPILE_DEFINITIONS>,;-D>"
              -MD -MF "${object}.d" -c "${source}" -o "${object}"
      COMMAND_EXPAND_LISTS VERBATIM)
    target_sources(${name} PRIVATE "${object}")
  endforeach()
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX)
endfunction()
