// Hands the buffers of one of XLA's custom calls to a PreparedCall. XLA's header comes with jaxlib,
// so this is built where it is used.
#include <oarlock/abi.h>
#include <xla/ffi/api/c_api.h>

#include <array>
#include <memory>
#include <mutex>
#include <string>
#include <tuple>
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

using CountHolders = void (*)(uint64_t token, int32_t change);

/// As in jax_ffi.py.
using Restore = uint64_t (*)(const char* stored, size_t size, char* message);
constexpr size_t kMessageBytes = 512;

Restore restore = nullptr;
RunPrepared run_prepared = nullptr;
CountHolders count_holders = nullptr;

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

XLA_FFI_Error* make_error(const XLA_FFI_CallFrame& frame, const char* message,
                          XLA_FFI_Error_Code code = XLA_FFI_Error_Code_INVALID_ARGUMENT) {
  XLA_FFI_Error_Create_Args error{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message, code};
  return frame.api->XLA_FFI_Error_Create(&error);
}

/// The only attribute is a token or, in an exported program, the stored call. It gives a token
/// with one more hold, or else 0 and a message.
uint64_t hold_call(const XLA_FFI_CallFrame& frame, char* message) {
  if (frame.attrs.types[0] == XLA_FFI_AttrType_STRING) {
    const auto* stored = static_cast<const XLA_FFI_ByteSpan*>(frame.attrs.attrs[0]);
    return restore(stored->ptr, stored->len, message);
  }
  const void* value = static_cast<const XLA_FFI_Scalar*>(frame.attrs.attrs[0])->value;
  const uint64_t token = *static_cast<const uint64_t*>(value);
  count_holders(token, 1);
  return token;
}

/// XLA destroys it with the program, which it keeps for as long as a run is queued.
class Hold {
 public:
  explicit Hold(uint64_t token) : token_(token) {}
  Hold(const Hold&) = delete;
  Hold& operator=(const Hold&) = delete;
  ~Hold() { count_holders(token_, -1); }

  [[nodiscard]] uint64_t token() const { return token_; }

 private:
  uint64_t token_;
};

/// The plug-in for each kind of device has its own copy of XLA, and so its own numbers for types.
template <int32_t kDeviceType>
XLA_FFI_TypeId type_of_hold{};

template <int32_t kDeviceType>
XLA_FFI_Error* give_program_a_hold(const XLA_FFI_CallFrame& frame) {
  XLA_FFI_TypeId& id = type_of_hold<kDeviceType>;
  static std::mutex registering;
  if (const std::lock_guard lock(registering); id.type_id == 0) {
    static const std::string name = "oarlock_hold_" + std::to_string(kDeviceType);
    static const XLA_FFI_TypeInfo info{XLA_FFI_TypeInfo_STRUCT_SIZE, nullptr,
                                       [](void* hold) { delete static_cast<Hold*>(hold); }};
    XLA_FFI_Type_Register_Args type{
        XLA_FFI_Type_Register_Args_STRUCT_SIZE, nullptr, {name.data(), name.size()}, &id, &info};
    if (XLA_FFI_Error* error = frame.api->XLA_FFI_Type_Register(&type)) return error;
  }
  std::array<char, kMessageBytes> message{};
  const uint64_t token = hold_call(frame, message.data());
  if (token == 0) return make_error(frame, message.data());
  auto hold = std::make_unique<Hold>(token);
  XLA_FFI_State_Set_Args state{
      XLA_FFI_State_Set_Args_STRUCT_SIZE, nullptr, frame.ctx, frame.stage, &id, hold.get()};
  if (XLA_FFI_Error* error = frame.api->XLA_FFI_State_Set(&state)) return error;
  std::ignore = hold.release();
  return nullptr;
}

template <int32_t kDeviceType>
XLA_FFI_Error* run(const XLA_FFI_CallFrame& frame, const ProgramPlace& place) {
  XLA_FFI_State_Get_Args hold{
      XLA_FFI_State_Get_Args_STRUCT_SIZE, nullptr, frame.ctx, XLA_FFI_ExecutionStage_INSTANTIATE,
      &type_of_hold<kDeviceType>,         nullptr};
  if (XLA_FFI_Error* error = frame.api->XLA_FFI_State_Get(&hold)) return error;
  const char* message = run_prepared(static_cast<const Hold*>(hold.state)->token(),
                                     memory_of(frame.args.args, frame.args.size).data(),
                                     memory_of(frame.rets.rets, frame.rets.size).data(), &place);
  if (message == nullptr) return nullptr;
  const auto* scratch = static_cast<const Scratch*>(place.context);
  const auto code = scratch != nullptr && scratch->has_run_out()
                        ? XLA_FFI_Error_Code_RESOURCE_EXHAUSTED
                        : XLA_FFI_Error_Code_INVALID_ARGUMENT;
  return make_error(frame, message, code);
}

template <int32_t kDeviceType>
XLA_FFI_Error* handle(const XLA_FFI_CallFrame& frame) {
  if (answer_if_asked_for_version(frame)) return nullptr;
  if (frame.stage == XLA_FFI_ExecutionStage_INSTANTIATE) {
    return give_program_a_hold<kDeviceType>(frame);
  }
  if (kDeviceType == OARLOCK_CPU) {
    return run<kDeviceType>(frame, {{OARLOCK_CPU, 0}, nullptr, nullptr, nullptr});
  }
  XLA_FFI_Stream_Get_Args queue{XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame.ctx, nullptr};
  if (XLA_FFI_Error* error = frame.api->XLA_FFI_Stream_Get(&queue)) return error;
  XLA_FFI_DeviceOrdinal_Get_Args where{XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, nullptr,
                                       frame.ctx, 0};
  if (XLA_FFI_Error* error = frame.api->XLA_FFI_DeviceOrdinal_Get(&where)) return error;
  Scratch scratch(frame);
  return run<kDeviceType>(
      frame, {{kDeviceType, where.device_ordinal}, queue.stream, Scratch::allocate, &scratch});
}

}  // namespace

extern "C" OARLOCK_ABI_EXPORT void oarlock_connect(RunPrepared runner, CountHolders counter,
                                                   Restore restorer) {
  restore = restorer;
  run_prepared = runner;
  count_holders = counter;
}

extern "C" OARLOCK_ABI_EXPORT XLA_FFI_Error* oarlock_on_cpu(XLA_FFI_CallFrame* frame) {
  return handle<OARLOCK_CPU>(*frame);
}

extern "C" OARLOCK_ABI_EXPORT XLA_FFI_Error* oarlock_on_cuda(XLA_FFI_CallFrame* frame) {
  return handle<OARLOCK_CUDA>(*frame);
}

extern "C" OARLOCK_ABI_EXPORT XLA_FFI_Error* oarlock_on_hip(XLA_FFI_CallFrame* frame) {
  return handle<OARLOCK_HIP>(*frame);
}
