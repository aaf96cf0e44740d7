#include "runtime.h"

#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "prelude.h"

namespace opencl {
namespace {

// Always the same, since some drivers compile a kernel again for each size.
constexpr size_t kGroupSize = 64;

constexpr const char* kCopySource = R"(
kernel void copy(long count, long bytes, TENSOR(from), Layout from_layout, TENSOR(to), Layout to_layout) {
  const long flat = get_global_id(0);
  if (flat >= count) return;
  const long source = from_offset + bytes * offset_in(&from_layout, flat);
  const long target = to_offset + bytes * offset_in(&to_layout, flat);
  for (long byte = 0; byte < bytes; ++byte) to_buffer[target + byte] = from_buffer[source + byte];
}
)";

void check(cl_int status, const char* what) {
  if (status == CL_INVALID_BUFFER_SIZE || status == CL_MEM_OBJECT_ALLOCATION_FAILURE) {
    fail<MemoryError>(what, " gave OpenCL error ", status);
  }
  if (status != CL_SUCCESS) fail<DeviceError>(what, " gave OpenCL error ", status);
}

/// Those of every platform that have doubles.
std::vector<cl_device_id> find_devices() {
  constexpr cl_uint kMost = 64;
  cl_platform_id platforms[kMost];
  cl_uint num_platforms = 0;
  if (clGetPlatformIDs(kMost, platforms, &num_platforms) != CL_SUCCESS) return {};
  std::vector<cl_device_id> found;
  for (cl_uint platform = 0; platform < num_platforms && platform < kMost; ++platform) {
    cl_device_id devices[kMost];
    cl_uint count = 0;
    clGetDeviceIDs(platforms[platform], CL_DEVICE_TYPE_ALL, kMost, devices, &count);
    for (cl_uint place = 0; place < count && place < kMost; ++place) {
      cl_device_fp_config doubles = 0;
      clGetDeviceInfo(devices[place], CL_DEVICE_DOUBLE_FP_CONFIG, sizeof(doubles), &doubles,
                      nullptr);
      if (doubles != 0) found.push_back(devices[place]);
    }
  }
  return found;
}

const std::vector<cl_device_id>& devices() {
  static const auto& all = *new std::vector(find_devices());
  return all;
}

/// One device in use. It is never destroyed, as arrays may outlive any static object.
class Context {
 public:
  static Context& of(int index) {
    static std::mutex mutex;
    static auto& all = *new std::map<int, Context>;
    const std::lock_guard lock(mutex);
    return all.try_emplace(index, devices().at(index)).first->second;
  }

  explicit Context(cl_device_id device) : device_(device) {
    cl_int status = CL_SUCCESS;
    context = clCreateContext(nullptr, 1, &device, nullptr, nullptr, &status);
    check(status, "clCreateContext");
    queue = clCreateCommandQueue(context, device, 0, &status);
    check(status, "clCreateCommandQueue");
  }

  cl_program program(const char* source) {
    const std::lock_guard lock(mutex_);
    cl_program& program = programs_[source];
    if (program == nullptr) program = build(source);
    return program;
  }

  cl_context context;
  cl_command_queue queue;

 private:
  cl_program build(const char* source) {
    const char* texts[] = {kPrelude, source};
    cl_int status = CL_SUCCESS;
    cl_program program = clCreateProgramWithSource(context, 2, texts, nullptr, &status);
    check(status, "clCreateProgramWithSource");
    if (clBuildProgram(program, 1, &device_, "", nullptr, nullptr) == CL_SUCCESS) return program;
    std::string log(1 << 16, '\0');
    clGetProgramBuildInfo(program, device_, CL_PROGRAM_BUILD_LOG, log.size(), log.data(), nullptr);
    clReleaseProgram(program);
    fail<DeviceError>("the kernels do not build: ", log);
  }

  cl_device_id device_;
  std::mutex mutex_;
  std::map<const char*, cl_program> programs_;
};

Layout layout_of(const AnyView& view) {
  Layout layout{.rank = view.rank()};
  for (int axis = 0; axis < view.rank(); ++axis) {
    layout.shape[axis] = view.shape(axis);
    layout.strides[axis] = view.stride(axis);
  }
  return layout;
}

}  // namespace

int Driver::count() {
  return static_cast<int>(devices().size());
}

void* Driver::allocate(int index, int64_t bytes, void* /*stream*/) {
  cl_int status = CL_SUCCESS;
  cl_mem buffer =
      clCreateBuffer(Context::of(index).context, CL_MEM_READ_WRITE, bytes, nullptr, &status);
  check(status, "clCreateBuffer");
  return buffer;
}

void Driver::release(int /*index*/, void* handle, void* /*stream*/) {
  // OpenCL keeps it until the commands that use it have finished.
  clReleaseMemObject(static_cast<cl_mem>(handle));
}

void* Driver::default_stream(int index) {
  return Context::of(index).queue;
}

void Driver::synchronize(int /*index*/, void* stream) {
  check(clFinish(static_cast<cl_command_queue>(stream)), "clFinish");
}

void Driver::copy(const AnyView& from, const AnyView& to, void* stream) {
  const int64_t item = from.dtype().bytes();
  if (from.device().type == kCpu) return write(from.handle(), from.size() * item, to, 0, stream);
  if (to.device().type == kCpu) return read(from, 0, from.size() * item, to.handle(), stream);
  Program(kCopySource, from.device().index, stream)
      .launch("copy", from.size(), item, from, layout_of(from), to, layout_of(to));
}

void read(const AnyView& from, int64_t first, int64_t bytes, void* to, void* stream) {
  if (bytes == 0) return;
  check(clEnqueueReadBuffer(static_cast<cl_command_queue>(stream), Elements(from).buffer, CL_TRUE,
                            from.byte_offset() + first, bytes, to, 0, nullptr, nullptr),
        "clEnqueueReadBuffer");
}

void write(const void* from, int64_t bytes, const AnyView& to, int64_t first, void* stream) {
  check(clEnqueueWriteBuffer(static_cast<cl_command_queue>(stream), Elements(to).buffer, CL_TRUE,
                             to.byte_offset() + first, bytes, from, 0, nullptr, nullptr),
        "clEnqueueWriteBuffer");
}

Program::Program(const char* source, int device, void* stream)
    : program_(Context::of(device).program(source)),
      queue_(static_cast<cl_command_queue>(stream)) {}

// A kernel object holds its arguments, so threads cannot share one.
Program::Launch::Launch(cl_program program, const char* name) {
  cl_int status = CL_SUCCESS;
  kernel_ = clCreateKernel(program, name, &status);
  check(status, "clCreateKernel");
}

void Program::Launch::set(size_t bytes, const void* value) {
  check(clSetKernelArg(kernel_, next_++, bytes, value), "clSetKernelArg");
}

void Program::Launch::enqueue(cl_command_queue queue, int64_t count) {
  const size_t items = (count + kGroupSize - 1) / kGroupSize * kGroupSize;
  check(
      clEnqueueNDRangeKernel(queue, kernel_, 1, nullptr, &items, &kGroupSize, 0, nullptr, nullptr),
      "clEnqueueNDRangeKernel");
}

}  // namespace opencl
