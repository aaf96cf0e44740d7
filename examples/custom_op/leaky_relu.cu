// The kernels of leaky_relu.cc for a GPU, in CUDA or in HIP.
#include <oarlock/extension.h>

using namespace oarlock::extension;

#if defined(OARLOCK_WITH_HIP)
#include <hip/hip_runtime.h>
#define GPU(name) hip##name
constexpr int32_t kGpu = kHip;
#else
#define GPU(name) cuda##name
constexpr int32_t kGpu = kCuda;
#endif

template <class T>
__global__ void leak_kernel(const T* x, const T* values, T* results, int64_t count, T slope) {
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += step) {
    results[i] = values[i] * (x[i] > 0 ? 1 : slope);
  }
}

template <class T>
void launch(const Call& call, const char* from, const char* to) {
  const View<const T> x = call.input<T>("x");
  const int blocks = x.size() < (1 << 24) ? x.size() / 256 + 1 : 1 << 16;
  leak_kernel<<<blocks, 256, 0, call.stream<GPU(Stream_t)>()>>>(
      x.data(), call.input<T>(from).data(), call.output<T>(to).data(), x.size(),
      call.attribute<T>("slope"));
  if (const auto status = GPU(GetLastError)(); status != GPU(Success)) {
    fail<DeviceError>(GPU(GetErrorString)(status));
  }
}

void add_gpu_kernels(Library& ops) {
  ops.find("leaky_relu").kernel<float, double>(kGpu, []<class T>(const Call& call) {
    launch<T>(call, "x", "y");
  });
  ops.find("leaky_relu_backward").kernel<float, double>(kGpu, []<class T>(const Call& call) {
    launch<T>(call, "grad", "dx");
  });
}
