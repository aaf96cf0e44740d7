// Loading extensions and device plug-ins, which are built against extension.h or abi.h.
//
//   const Registry& ops = load_library("leaky_relu.so");
//   const Tensor y = ops.call("leaky_relu", {.inputs = {x}, .attributes = {0.1}})[0];
#pragma once

#include <filesystem>

#include "oarlock/export.h"
#include "oarlock/registry.h"

namespace oarlock {

/// Returns the library's own operators. Its devices, and its kernels for built-in operators, join
/// registry(). Nothing is ever unloaded, and a file that was rebuilt is loaded anew.
/// Throws BuildError if the file is no such library, or its definitions are wrong.
OARLOCK_API const Registry& load_library(const std::filesystem::path& path);

}  // namespace oarlock
