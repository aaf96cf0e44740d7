enable_language(C)

# GoogleTest without GoogleMock would take the names of the targets that are fetched.
find_path(OARLOCK_GMOCK_HEADERS gmock/gmock.h HINTS ${GTest_ROOT} ${GTEST_ROOT} PATH_SUFFIXES include)
if(OARLOCK_GMOCK_HEADERS)
  find_package(GTest QUIET)
endif()
if(NOT TARGET GTest::gmock_main)
  set(archive ${CMAKE_CURRENT_BINARY_DIR}/googletest.tar.gz)
  if(NOT FETCHCONTENT_SOURCE_DIR_GOOGLETEST AND NOT EXISTS ${archive})
    set(OARLOCK_GTEST_URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
        CACHE STRING "Where to get GoogleTest, if it is not installed")
    file(DOWNLOAD ${OARLOCK_GTEST_URL} ${archive}.part STATUS status INACTIVITY_TIMEOUT 15 TIMEOUT 90)
    if(NOT status MATCHES "^0;")
      list(GET status 1 cause)
      set(reason "GoogleTest and GoogleMock are not installed, and cannot be downloaded: ${cause}")
      if("$ENV{OARLOCK_TEST_EVERYTHING}" STREQUAL "1")
        message(FATAL_ERROR "${reason}")
      endif()
      message(WARNING "${reason}. The C++ tests will be skipped.")
      add_test(NAME oarlock_tests COMMAND ${CMAKE_COMMAND} -E echo "Skipped: ${reason}")
      set_tests_properties(oarlock_tests PROPERTIES SKIP_REGULAR_EXPRESSION "Skipped")
      return()
    endif()
    file(RENAME ${archive}.part ${archive})
  endif()
  include(FetchContent)
  FetchContent_Declare(googletest URL ${archive})
  set(INSTALL_GTEST OFF)
  set(shared ${BUILD_SHARED_LIBS})
  set(BUILD_SHARED_LIBS OFF)
  FetchContent_MakeAvailable(googletest)
  set(BUILD_SHARED_LIBS ${shared})
  list(APPEND unoptimised gtest gmock gmock_main)
endif()

add_executable(oarlock_tests
  backends/attention_test.cc
  base/runtime_test.cc
  check/check_test.cc
  core/contract_test.cc
  core/pattern_test.cc
  core/registry_test.cc
  core/sparse_test.cc
  core/tensor_test.cc
  ops/attention_test.cc
  ops/elementwise_test.cc
  ops/factors_test.cc
  ops/graphs_test.cc
  ops/half_test.cc
  ops/inverse_test.cc
  ops/linear_test.cc
  ops/selected_test.cc
  plugins/device_test.cc
  plugins/library_test.cc)
# A shared library hides what these look at.
if(NOT BUILD_SHARED_LIBS)
  target_sources(oarlock_tests PRIVATE
    backends/plan_test.cc
    base/cpu_quota_test.cc
    check/faults_test.cc
    core/opt_in_test.cc
    core/plan_cache_test.cc
    base/memory_test.cc
    base/parallel_test.cc)
  if("amx" IN_LIST oarlock_bfloat16_sets)
    # The kernels for AMX under another name, with a model in the place of their instructions.
    set(cpu ${PROJECT_SOURCE_DIR}/src/backends/cpu)
    add_library(matrix_model OBJECT ${cpu}/attention/pair_products.cc ${cpu}/linear/micro_kernels.cc)
    target_include_directories(matrix_model PRIVATE matrix_model)
    oarlock_set_options(matrix_model)
    target_compile_definitions(matrix_model PRIVATE OARLOCK_TARGET_AMX amx=modelled_amx)
    target_sources(oarlock_tests PRIVATE backends/matrix_model_test.cc $<TARGET_OBJECTS:matrix_model>)
  endif()
endif()

foreach(source contracts.cc features.cc plain.c rounds_upward.cc toy_device.cc)
  get_filename_component(name ${source} NAME_WE)
  string(TOUPPER ${name} macro)
  oarlock_add_extension(${name} ../extensions/${source})
  oarlock_set_options(${name})
  add_dependencies(oarlock_tests ${name})
  target_compile_definitions(oarlock_tests PRIVATE ${macro}_LIBRARY="$<TARGET_FILE:${name}>")
  list(APPEND unoptimised ${name})
endforeach()
target_compile_definitions(oarlock_tests PRIVATE
  PLAIN_SOURCE="${PROJECT_SOURCE_DIR}/tests/extensions/plain.c")

oarlock_set_options(oarlock_tests)
oarlock_merge_sources(oarlock_tests)
if(NOT MSVC)
  # Optimising the tests would take far longer than running them.
  foreach(target oarlock_tests ${unoptimised})
    target_compile_options(${target} PRIVATE -O0)
  endforeach()
endif()
if(MINGW)
  # Merged, the tests have more sections than a plain object file holds.
  target_compile_options(oarlock_tests PRIVATE -Wa,-mbig-obj)
endif()
target_include_directories(oarlock_tests PRIVATE .)
target_link_libraries(oarlock_tests PRIVATE oarlock GTest::gmock_main GTest::gmock GTest::gtest)
add_test(NAME oarlock_tests COMMAND oarlock_tests --gtest_brief=1)

add_subdirectory(${PROJECT_SOURCE_DIR}/examples/cpp example)
add_test(NAME tour COMMAND tour)
add_test(NAME attention_example COMMAND attention)
set_tests_properties(attention_example PROPERTIES
  PASS_REGULAR_EXPRESSION "out is \\[8, 1024, 64\\], and starts with 0.50")
add_test(NAME extension_example COMMAND extension $<TARGET_FILE:leaky_relu>)
set_tests_properties(extension_example PROPERTIES PASS_REGULAR_EXPRESSION "-0.5 4")

# Only so that the linters see these. The tests of Python and of installs build and run them.
if(CMAKE_EXPORT_COMPILE_COMMANDS)
  set(example ${PROJECT_SOURCE_DIR}/examples/builtin_operator)
  add_library(builtin_operator OBJECT EXCLUDE_FROM_ALL
    ${example}/src/ops/squares.cc ${example}/src/backends/cpu/squares_kernels.cc)
  target_include_directories(builtin_operator PRIVATE ${example}/include)
  oarlock_set_options(builtin_operator)
  find_package(OpenCL QUIET)
  if(OpenCL_FOUND)
    add_subdirectory(${PROJECT_SOURCE_DIR}/examples/opencl_device opencl_device)
    oarlock_set_options(oarlock_opencl)
  endif()
endif()
