// The system's loader.
#pragma once

#include <filesystem>

namespace oarlock::plugins {

/// Loads the file as it is now, and never unloads it. An unchanged file gives the same handle.
/// Throws BuildError with the system's reason. One thread at a time.
void* open_shared_library(const std::filesystem::path& path);

/// Null if there is none.
void* find_symbol(void* library, const char* name);

}  // namespace oarlock::plugins
