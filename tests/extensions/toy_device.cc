// Two devices called "toy", in ordinary memory behind handles that are no addresses. They run under
// the sanitizers and the emulators, where OpenCL does not.
#include <oarlock/extension.h>

#include <algorithm>
#include <cstddef>
#include <utility>

using namespace oarlock::extension;

namespace {

constexpr int32_t kToy = 100;

using Buffer = std::vector<std::byte>;

std::byte* element(const AnyView& view, int64_t flat) {
  int64_t offset = 0;
  for (int axis = view.rank() - 1; axis >= 0; --axis) {
    offset += flat % view.shape(axis) * view.stride(axis);
    flat /= view.shape(axis);
  }
  auto* start = view.device().type == kCpu ? static_cast<std::byte*>(view.handle())
                                           : static_cast<Buffer*>(view.handle())->data();
  return start + view.byte_offset() + offset * view.dtype().bytes();
}

thread_local int current = 0;

struct Toy {
  static constexpr bool kHandlesAreAddresses = false;

  static int count() { return 2; }
  static int make_current(int index) { return std::exchange(current, index); }
  static void* allocate(int /*index*/, int64_t bytes, void* /*stream*/) {
    if (bytes > 1 << 24) fail<MemoryError>("a toy has 16 MiB");
    return new Buffer(bytes);
  }
  static void release(int /*index*/, void* handle, void* /*stream*/) {
    delete static_cast<Buffer*>(handle);
  }
  static void* default_stream(int index) {
    static int64_t numbers[] = {10, 11};
    return &numbers[index];
  }
  static void synchronize(int /*index*/, void* stream) {
    if (*static_cast<int64_t*>(stream) < 0) fail<DeviceError>("the stream has failed");
  }
  static void copy(const AnyView& from, const AnyView& to, void* /*stream*/) {
    for (int64_t flat = 0, count = from.size(); flat < count; ++flat) {
      std::copy_n(element(from, flat), from.dtype().bytes(), element(to, flat));
    }
  }
};

template <class T>
T* address(const AnyView& view) {
  return reinterpret_cast<T*>(static_cast<Buffer*>(view.handle())->data() + view.byte_offset());
}

/// -y^T grad y^T.
void inverse_backward(const Call& call) {
  const AnyView result = call.output("da");
  const int64_t n = result.shape(-1);
  const double* y = address<double>(call.input("y"));
  const double* grad = address<double>(call.input("grad"));
  double* da = address<double>(result);
  double* half = address<double>(call.scratch<double>(n));
  for (int64_t row = 0; row * n < result.size(); ++row) {
    const int64_t first = row / n * n * n;
    std::fill_n(half, n, 0);
    std::fill_n(da + row * n, n, 0);
    if (std::count(grad + first, grad + first + n * n, 0) == n * n) continue;
    for (int64_t pair = 0; pair < n * n; ++pair) {
      half[pair % n] += y[first + pair / n * n + row % n] * grad[first + pair];
    }
    for (int64_t pair = 0; pair < n * n; ++pair) {
      da[row * n + pair / n] -= half[pair % n] * y[first + pair];
    }
  }
}

}  // namespace

OARLOCK_EXTENSION(ops) {
  ops.add_driver<Toy>("toy", kToy);
  ops.find("inverse_backward").kernel<double>(kToy, inverse_backward);
  // A wrong one, which the check must catch.
  ops.find("inverse").kernel<double>(
      kToy, [](const Call& call) { Toy::copy(call.input("a"), call.output("y"), nullptr); });
  ops.define("current", "The current device, in the kernel and then in each of its tasks.")
      .input("x", "N")
      .output("y", "N")
      .kernel<int64_t>(kToy, [](const Call& call) {
        int64_t* y = address<int64_t>(call.output("y"));
        const int64_t count = call.input("x").size();
        if (count == 1) fail("there are no tasks");
        y[0] = current;
        call.parallel_for(count - 1, 1, [y](int64_t task, int64_t) { y[task + 1] = current; });
      });
  ops.define("current_outside").output("y", "").kernel<int64_t>(kCpu, [](const Call& call) {
    call.output<int64_t>("y")() = current;
  });
  ops.define("add_stream", "x plus the number that its stream points to.")
      .input("x", "...")
      .output("y", "...")
      .kernel<int64_t>(kToy, [](const Call& call) {
        const AnyView x = call.input("x");
        std::transform(address<int64_t>(x), address<int64_t>(x) + x.size(),
                       address<int64_t>(call.output("y")),
                       [&](int64_t value) { return value + *call.stream<int64_t*>(); });
      });
}
