// OpenCL's devices, memory and queues, and launching a kernel.
#pragma once

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <oarlock/extension.h>

#include <cstdint>
#include <type_traits>

namespace opencl {

using namespace oarlock::extension;

/// A handle is a cl_mem, and a stream is a cl_command_queue that runs in order.
struct Driver {
  static constexpr bool kHandlesAreAddresses = false;

  static int count();
  static void* allocate(int index, int64_t bytes, void* stream);
  static void release(int index, void* handle, void* stream);
  static void* default_stream(int index);
  static void synchronize(int index, void* stream);
  static void copy(const AnyView& from, const AnyView& to, void* stream);
};

/// As in the kernels' prelude.
struct Layout {
  cl_long rank = 0;
  cl_long shape[16] = {};
  cl_long strides[16] = {};
};

/// What a kernel declares as TENSOR(x), and reads by get_real(AT(x), place) and its like.
struct Elements {
  /// For an input that was left out. Its type is 0.
  Elements() = default;
  Elements(const AnyView& view) : Elements(view, view.dtype()) {}
  Elements(const AnyView& view, DType dtype)
      : buffer(static_cast<cl_mem>(view.handle())),
        offset(view.byte_offset()),
        type(static_cast<int>(dtype.kind) * 256 + dtype.bits) {}

  cl_mem buffer = nullptr;
  cl_long offset = 0;
  cl_int type = 0;
};

/// The kernels of one source, on one queue. The source is built once for each device.
class Program {
 public:
  Program(const char* source, int device, void* stream);
  Program(const char* source, const Call& call)
      : Program(source, call.device().index, call.stream()) {}

  /// Queues a kernel for `count` work items. Its first parameter is that count, as a long, and it
  /// must ignore any item past it. Integers arrive as long, and structs as they are.
  template <class... Arguments>
  void launch(const char* name, int64_t count, const Arguments&... arguments) const {
    if (count == 0) return;
    Launch launch(program_, name);
    launch.add(count);
    (launch.add(arguments), ...);
    launch.enqueue(queue_, count);
  }

 private:
  class Launch {
   public:
    Launch(cl_program program, const char* name);
    Launch(const Launch&) = delete;
    Launch& operator=(const Launch&) = delete;
    ~Launch() { clReleaseKernel(kernel_); }

    template <class T>
    void add(const T& value) {
      if constexpr (std::is_convertible_v<T, Elements>) {
        const Elements elements = value;
        set(sizeof(cl_mem), &elements.buffer);
        add(elements.offset);
        add(elements.type);
      } else if constexpr (std::is_integral_v<T>) {
        const cl_long whole = value;
        set(sizeof(whole), &whole);
      } else {
        set(sizeof(T), &value);  // NOLINT(bugprone-sizeof-expression): T may be a cl_mem.
      }
    }

    void enqueue(cl_command_queue queue, int64_t count);

   private:
    void set(size_t bytes, const void* value);

    cl_kernel kernel_;
    cl_uint next_ = 0;
  };

  cl_program program_;
  cl_command_queue queue_;
};

/// Both wait until they are done. `first` counts bytes from the view's first element.
void read(const AnyView& from, int64_t first, int64_t bytes, void* to, void* stream);
void write(const void* from, int64_t bytes, const AnyView& to, int64_t first, void* stream);

/// A scratch buffer, which a kernel declares as a plain pointer.
template <class T>
cl_mem scratch(const Call& call, int64_t count) {
  return static_cast<cl_mem>(call.scratch<T>(count).handle());
}

}  // namespace opencl
