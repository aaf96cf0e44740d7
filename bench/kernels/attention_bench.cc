// Times attention on each tuned back end, beside the multiply-add peak of its instruction set.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "base/parallel.h"
#include "oarlock/oarlock.h"

namespace oarlock {

// clang-format off
namespace cpu::baseline { double multiply_add_at_peak(); }
namespace cpu::avx2 { double multiply_add_at_peak(); }
namespace cpu::avx512 { double multiply_add_at_peak(); }
namespace cpu::neon { double multiply_add_at_peak(); }
// clang-format on

namespace {

const std::map<std::string, double (*)()> kPeaks = {
#if defined(__x86_64__)
    {"avx2", cpu::avx2::multiply_add_at_peak},
    {"avx512", cpu::avx512::multiply_add_at_peak},
#elif defined(__aarch64__)
    {"neon", cpu::neon::multiply_add_at_peak},
#endif
    {"baseline", cpu::baseline::multiply_add_at_peak}};

struct Workload {
  std::string name;
  Pattern pattern;
  int64_t head_size = 64;
  int64_t heads = 8;
};

Tensor random_tensor(const Dims& shape) {
  static std::mt19937 engine;
  std::normal_distribution<float> normal;
  Tensor tensor(kFloat32, shape);
  for (float& value : tensor.values<float>()) {
    value = normal(engine);
  }
  return tensor;
}

Pattern random_keys(int length, int per_row) {
  std::mt19937 engine;
  std::vector<int> queries;
  std::vector<int> keys;
  for (int pair = 0; pair < length * per_row; ++pair) {
    queries.push_back(pair / per_row);
    keys.push_back(static_cast<int>(engine() % length));
  }
  return Pattern::from_edges(queries, keys, length);
}

template <class Work>
double seconds_for(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double peak_rate(const std::string& backend) {
  std::vector<double> flops(size_t{16} * num_threads());
  const double seconds = seconds_for([&] {
    parallel_for(std::ssize(flops), num_threads(),
                 [&](int64_t task) { flops[task] = kPeaks.at(backend)(); });
  });
  return std::accumulate(flops.begin(), flops.end(), 0.0) / seconds;
}

void run(benchmark::State& state, const std::string& backend, const Workload& load, bool backward) {
  const Registry kernels = registry().only(backend);
  const Tensor q = random_tensor({load.heads, load.pattern.num_queries(), load.head_size});
  const Tensor k = random_tensor({load.heads, load.pattern.num_keys(), load.head_size});
  const Tensor v = random_tensor(k.shape());
  const Tensor grad = random_tensor(q.shape());
  Arguments arguments{{q, k, v, load.pattern, {}}, {Attribute()}};
  const std::vector<Tensor> forward = kernels.call("sparse_attention", arguments);
  if (backward) arguments.inputs.insert(arguments.inputs.end(), {grad, forward[0], forward[1], {}});
  const char* op = backward ? "sparse_attention_backward" : "sparse_attention";
  const auto flops =
      static_cast<double>((backward ? 10 : 4) * load.pattern.nnz() * load.heads * load.head_size);

  // The peak is measured between the calls, since a shared machine's speed changes by the second.
  double best_rate = 0;
  double best_peak = 0;
  while (state.KeepRunning()) {
    const double seconds =
        seconds_for([&] { benchmark::DoNotOptimize(kernels.call(op, arguments)); });
    state.SetIterationTime(seconds);
    best_rate = std::max(best_rate, flops / seconds);
    best_peak = std::max(best_peak, peak_rate(backend));
  }
  state.counters["GFLOP/s"] = best_rate / 1e9;
  state.counters["peak"] = best_peak / 1e9;
  state.counters["percent"] = 100 * best_rate / best_peak;
}

void register_all() {
  const std::vector<Workload> loads = {{"window_512", Pattern::window(4096, 511)},
                                       {"window_2048", Pattern::window(8192, 2047), 64, 2},
                                       {"window_512_d128", Pattern::window(4096, 511), 128, 4},
                                       {"window_64", Pattern::window(4096, 63)},
                                       {"dilated_512", Pattern::window(8192, 511, 0, 4), 64, 4},
                                       {"causal", Pattern::causal(2048)},
                                       {"scattered", random_keys(4096, 32)},
                                       {"one_query", Pattern::causal({1, 32768})}};
  for (const Backend& backend : registry().backends()) {
    if (!kPeaks.contains(backend.name)) continue;
    for (const Workload& load : loads) {
      for (const bool backward : {false, true}) {
        const std::string name =
            backend.name + "/" + load.name + (backward ? "/backward" : "/forward");
        benchmark::RegisterBenchmark(name.c_str(), run, backend.name, load, backward)
            ->UseManualTime()
            ->Unit(benchmark::kMillisecond);
      }
    }
  }
}

}  // namespace
}  // namespace oarlock

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  oarlock::register_all();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
