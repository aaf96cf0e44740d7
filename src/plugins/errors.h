// Errors on their way across abi.h, in both directions.
#pragma once

#include <exception>
#include <string>
#include <string_view>

#include "oarlock/abi.h"

struct OarlockError {
  int32_t kind = OARLOCK_OTHER_ERROR;
  std::string message{};
  /// In place of those, for an error of the host's own.
  std::exception_ptr thrown{};
};

namespace oarlock::plugins {

/// Frees the error, if there is one, and throws it in the name of `who`.
void raise(std::string_view who, OarlockError* error);

/// Frees the error, if there is one, and throws it for `caught` to hand back as it was.
void pass_on(OarlockError* error);

/// Runs `work` for a library, through which no exception may pass.
template <class Work>
OarlockError* caught(Work work) noexcept {
  try {
    work();
    return nullptr;
  } catch (const OarlockError& passed) {
    return new OarlockError(passed);
  } catch (...) {
    return new OarlockError{.thrown = std::current_exception()};
  }
}

}  // namespace oarlock::plugins
