// leaky_relu(x, slope=0.01), with its gradient.
#include <oarlock/extension.h>

using namespace oarlock::extension;

/// Writes `from` where x is positive, and slope * `from` elsewhere.
template <class T>
void leak(const Call& call, const char* from, const char* to) {
  const View<const T> x = call.input<T>("x");
  const View<const T> values = call.input<T>(from);
  const View<T> results = call.output<T>(to);
  const T slope = call.attribute<T>("slope");
  call.parallel_for(x.size(), 1 << 15, [=](int64_t first, int64_t end) {
    for (int64_t i = first; i < end; ++i) {
      results[i] = values[i] * (x[i] > 0 ? 1 : slope);
    }
  });
}

void add_gpu_kernels(Library& ops);

OARLOCK_EXTENSION(ops) {
  ops.define("leaky_relu", "x where it is positive, and slope * x elsewhere.")
      .input("x", "...")
      .attribute("slope", 0.01)
      .output("y", "...")
      .backward("leaky_relu_backward")
      .kernel<float, double>(kCpu, []<class T>(const Call& call) { leak<T>(call, "x", "y"); });
  ops.define("leaky_relu_backward", "The gradient for x, from the gradient for y.")
      .input("grad", "...")
      .input("x", "...")
      .attribute("slope", 0.01)
      .output("dx", "...")
      .kernel<float, double>(kCpu, []<class T>(const Call& call) { leak<T>(call, "grad", "dx"); });
#if defined(OARLOCK_WITH_CUDA) || defined(OARLOCK_WITH_HIP)
  add_gpu_kernels(ops);
#endif
}
