// Hands the buffers of one of XLA's custom calls to a PreparedCall. XLA's header comes with jaxlib,
// so this is built where it is used.
#include <oarlock/abi.h>
#include <xla/ffi/api/c_api.h>

#include <utility>
#include <vector>

namespace {

/// As in prepared_call.h.
struct ProgramPlace {
  OarlockDevice device;
  void* stream;
  void* (*allocate)(void* context, int64_t bytes);
  void* context;
};

using RunPrepared = const char* (*)(uint64_t token, void* const* inputs, void* const* outputs,
                                    const ProgramPlace* place);

RunPrepared run_prepared = nullptr;

std::vector<void*> memory_of(void* const* buffers, int64_t count) {
  std::vector<void*> memory(count);
  for (int64_t place = 0; place < count; ++place) {
    memory[place] = static_cast<const XLA_FFI_Buffer*>(buffers[place])->data;
  }
  return memory;
}

bool answer_if_asked_for_version(const XLA_FFI_CallFrame& frame) {
  // The name of its type differs between releases of XLA.
  auto* extension = frame.extension_start;
  if (extension == nullptr || extension->type != XLA_FFI_Extension_Metadata) return false;
  XLA_FFI_Metadata& metadata = *reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata;
  metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                          XLA_FFI_API_MINOR};
  metadata.traits = 0;
  return true;
}

/// Memory from XLA's allocator, which goes back in the order of the stream.
class Scratch {
 public:
  explicit Scratch(const XLA_FFI_CallFrame& frame) : frame_(frame) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  ~Scratch() {
    for (const auto& [memory, bytes] : taken_) {
      XLA_FFI_DeviceMemory_Free_Args given{XLA_FFI_DeviceMemory_Free_Args_STRUCT_SIZE, nullptr,
                                           frame_.ctx, bytes, memory};
      failed(frame_.api->XLA_FFI_DeviceMemory_Free(&given));
    }
  }

  static void* allocate(void* context, int64_t bytes) {
    Scratch& own = *static_cast<Scratch*>(context);
    XLA_FFI_DeviceMemory_Allocate_Args asked{XLA_FFI_DeviceMemory_Allocate_Args_STRUCT_SIZE,
                                             nullptr,
                                             own.frame_.ctx,
                                             static_cast<size_t>(bytes),
                                             /*alignment=*/16,
                                             nullptr};
    own.has_run_out_ = own.failed(own.frame_.api->XLA_FFI_DeviceMemory_Allocate(&asked));
    if (own.has_run_out_) return nullptr;
    return own.taken_.emplace_back(asked.data, asked.size).first;
  }

  [[nodiscard]] bool has_run_out() const { return has_run_out_; }

 private:
  bool failed(XLA_FFI_Error* error) const {
    if (error == nullptr) return false;
    XLA_FFI_Error_Destroy_Args done{XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
    frame_.api->XLA_FFI_Error_Destroy(&done);
    return true;
  }

  const XLA_FFI_CallFrame& frame_;
  std::vector<std::pair<void*, size_t>> taken_;
  bool has_run_out_ = false;
};

/// The call's only attribute is its token.
XLA_FFI_Error* run(const XLA_FFI_CallFrame& frame, const ProgramPlace& place) {
  const void* token = static_cast<const XLA_FFI_Scalar*>(frame.attrs.attrs[0])->value;
  const char* message = run_prepared(*static_cast<const uint64_t*>(token),
                                     memory_of(frame.args.args, frame.args.size).data(),
                                     memory_of(frame.rets.rets, frame.rets.size).data(), &place);
  if (message == nullptr) return nullptr;
  const auto* scratch = static_cast<const Scratch*>(place.context);
  const auto code = scratch != nullptr && scratch->has_run_out()
                        ? XLA_FFI_Error_Code_RESOURCE_EXHAUSTED
                        : XLA_FFI_Error_Code_INVALID_ARGUMENT;
  XLA_FFI_Error_Create_Args error{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message, code};
  return frame.api->XLA_FFI_Error_Create(&error);
}

XLA_FFI_Error* handle(const XLA_FFI_CallFrame& frame, int32_t device_type) {
  if (answer_if_asked_for_version(frame)) return nullptr;
  if (device_type == OARLOCK_CPU) return run(frame, {{OARLOCK_CPU, 0}, nullptr, nullptr, nullptr});
  XLA_FFI_Stream_Get_Args queue{XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame.ctx, nullptr};
  if (XLA_FFI_Error* error = frame.api->XLA_FFI_Stream_Get(&queue)) return error;
  XLA_FFI_DeviceOrdinal_Get_Args where{XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, nullptr,
                                       frame.ctx, 0};
  if (XLA_FFI_Error* error = frame.api->XLA_FFI_DeviceOrdinal_Get(&where)) return error;
  Scratch scratch(frame);
  return run(frame,
             {{device_type, where.device_ordinal}, queue.stream, Scratch::allocate, &scratch});
}

}  // namespace

extern "C" OARLOCK_ABI_EXPORT void oarlock_connect(RunPrepared given) {
  run_prepared = given;
}

extern "C" OARLOCK_ABI_EXPORT XLA_FFI_Error* oarlock_on_cpu(XLA_FFI_CallFrame* frame) {
  return handle(*frame, OARLOCK_CPU);
}

extern "C" OARLOCK_ABI_EXPORT XLA_FFI_Error* oarlock_on_cuda(XLA_FFI_CallFrame* frame) {
  return handle(*frame, OARLOCK_CUDA);
}

extern "C" OARLOCK_ABI_EXPORT XLA_FFI_Error* oarlock_on_hip(XLA_FFI_CallFrame* frame) {
  return handle(*frame, OARLOCK_HIP);
}
