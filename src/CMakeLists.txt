add_library(oarlock
  base/cpu_features.cc
  base/cpu_quota.cc
  base/interrupts.cc
  base/memory.cc
  base/parallel.cc
  base/thread_count.cc
  base/thread_pool.cc
  base/version.cc
  core/attributes.cc
  core/contract.cc
  core/drivers.cc
  core/given_outputs.cc
  core/integers.cc
  core/layout.cc
  core/numbers.cc
  core/plan_cache.cc
  core/registry.cc
  core/sizes.cc
  core/tensor.cc
  core/pattern/combine.cc
  core/pattern/counting.cc
  core/pattern/encoding.cc
  core/pattern/expand.cc
  core/pattern/formula.cc
  core/pattern/from_indices.cc
  core/pattern/from_masks.cc
  core/pattern/from_rules.cc
  core/pattern/key_sorter.cc
  core/pattern/merge.cc
  core/pattern/pattern.cc
  core/pattern/places.cc
  core/pattern/row_reader.cc
  core/pattern/rules.cc
  core/pattern/run_table.cc
  core/pattern/select.cc
  core/pattern/storage.cc
  core/pattern/used_keys.cc
  core/sparse/checks.cc
  core/sparse/dense.cc
  core/sparse/formats.cc
  core/sparse/sorting.cc
  core/sparse/sparse.cc
  core/weight/modes.cc
  core/weight/packed_weight.cc
  ops/attention/attention.cc
  ops/attention/definition.cc
  ops/attention/problem.cc
  ops/attention/reference.cc
  ops/elementwise/cells.cc
  ops/elementwise/definition.cc
  ops/elementwise/elementwise.cc
  ops/elementwise/promotion.cc
  ops/elementwise/reference.cc
  ops/inverse/definition.cc
  ops/inverse/inverse.cc
  ops/inverse/problem.cc
  ops/inverse/reference.cc
  ops/linear/definition.cc
  ops/linear/linear.cc
  ops/linear/reference.cc
  backends/builtins.cc
  check/attention_cases.cc
  check/case.cc
  check/check.cc
  check/elementwise_cases.cc
  check/expectation.cc
  check/halves.cc
  check/inverse_cases.cc
  check/linear_cases.cc
  check/mirror.cc
  plugins/calls.cc
  plugins/definitions.cc
  plugins/driver.cc
  plugins/errors.cc
  plugins/host.cc
  plugins/library.cc
  plugins/shared_library.cc
  plugins/staging.cc
  plugins/validation.cc
  plugins/values.cc)
add_library(oarlock::oarlock ALIAS oarlock)

find_package(Threads REQUIRED)
oarlock_set_options(oarlock)
oarlock_merge_sources(oarlock)
target_link_libraries(oarlock PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_include_directories(oarlock INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_definitions(oarlock PRIVATE OARLOCK_BUILDING OARLOCK_VERSION="${PROJECT_VERSION}")
if(BUILD_SHARED_LIBS)
  target_compile_definitions(oarlock PUBLIC OARLOCK_SHARED)
  set_target_properties(oarlock PROPERTIES
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  # The linkers of Windows and macOS refuse undefined symbols unasked.
  if(NOT WIN32 AND NOT APPLE)
    target_link_options(oarlock PRIVATE
      LINKER:--no-undefined LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  endif()
endif()

add_subdirectory(backends/cpu)
