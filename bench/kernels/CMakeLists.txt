find_package(benchmark QUIET)
if(NOT benchmark_FOUND)
  include(FetchContent)
  FetchContent_Declare(benchmark
    URL https://github.com/google/benchmark/archive/refs/tags/v1.9.1.tar.gz)
  set(BENCHMARK_ENABLE_TESTING OFF)
  set(BENCHMARK_ENABLE_INSTALL OFF)
  FetchContent_MakeAvailable(benchmark)
endif()

add_executable(oarlock_bench attention_bench.cc)
oarlock_set_options(oarlock_bench)
oarlock_add_simd_sources(oarlock_bench "${oarlock_instruction_sets}" peak.cc)
target_link_libraries(oarlock_bench PRIVATE oarlock benchmark::benchmark)
