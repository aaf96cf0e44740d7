// Hands the buffers of one of XLA's custom calls to a PreparedCall. XLA's header comes with jaxlib,
// so this is built where it is used.
#include <oarlock/abi.h>
#include <xla/ffi/api/c_api.h>

#include <vector>

namespace {

using RunPrepared = const char* (*)(uint64_t token, void* const* inputs, void* const* outputs);

RunPrepared run_prepared = nullptr;

std::vector<void*> memory_of(void* const* buffers, int64_t count) {
  std::vector<void*> memory(count);
  for (int64_t place = 0; place < count; ++place) {
    memory[place] = static_cast<const XLA_FFI_Buffer*>(buffers[place])->data;
  }
  return memory;
}

bool answer_if_asked_for_version(const XLA_FFI_CallFrame& frame) {
  XLA_FFI_Extension_Base* extension = frame.extension_start;
  if (extension == nullptr || extension->type != XLA_FFI_Extension_Metadata) return false;
  XLA_FFI_Metadata& metadata = *reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata;
  metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                          XLA_FFI_API_MINOR};
  metadata.traits = 0;
  return true;
}

}  // namespace

extern "C" OARLOCK_ABI_EXPORT void oarlock_connect(RunPrepared run) {
  run_prepared = run;
}

/// The call's only attribute is its token.
extern "C" OARLOCK_ABI_EXPORT XLA_FFI_Error* oarlock_handle(XLA_FFI_CallFrame* frame) {
  if (answer_if_asked_for_version(*frame)) return nullptr;
  const void* token = static_cast<const XLA_FFI_Scalar*>(frame->attrs.attrs[0])->value;
  const char* message = run_prepared(*static_cast<const uint64_t*>(token),
                                     memory_of(frame->args.args, frame->args.size).data(),
                                     memory_of(frame->rets.rets, frame->rets.size).data());
  if (message == nullptr) return nullptr;
  XLA_FFI_Error_Create_Args error{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message,
                                  XLA_FFI_Error_Code_INVALID_ARGUMENT};
  return frame->api->XLA_FFI_Error_Create(&error);
}
