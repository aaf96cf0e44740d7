// Devices other than the CPU. Plug-ins supply them, through load_library.
//
//   const Tensor there = to_device(a, find_device("opencl"));
//   const Tensor back = to_device(inverse(there), Device{});
#pragma once

#include <string_view>

#include "oarlock/any_array.h"
#include "oarlock/export.h"
#include "oarlock/tensor.h"

namespace oarlock {

/// From a name such as "cpu", "opencl" or "opencl:1". Throws DeviceError if it is not there.
OARLOCK_API Device find_device(std::string_view name);

/// A row-major copy, even on the same device.
OARLOCK_API Tensor to_device(const TensorView& tensor, Device device);

/// A copy of each part. A sparse array that leaves the CPU has its indices checked first.
OARLOCK_API AnyArray parts_to_device(const AnyArray& array, Device device);

/// Queues this thread's later work for `device` on `stream`, such as a cudaStream_t or a
/// cl_command_queue, which must outlive it. Null restores the plug-in's own.
OARLOCK_API void set_stream(Device device, void* stream);
OARLOCK_API void* current_stream(Device device);

/// Waits for the work on the current stream. A copy to the CPU does that too.
OARLOCK_API void synchronize(Device device);

}  // namespace oarlock
