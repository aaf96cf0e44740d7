// Exceptions, as the errors of abi.h.
#pragma once

#include <cstdio>
#include <new>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "oarlock/abi.h"
#include "oarlock/dtype.h"
#include "oarlock/error.h"

namespace oarlock::extension {

using oarlock::DeviceError;
using oarlock::Error;
using oarlock::MemoryError;
using oarlock::SingularMatrixError;
using oarlock::TypeError;
using oarlock::ValueError;

namespace detail {

// Messages are made out of line and cold, which keeps an extension quick to compile.
template <class Part>
[[gnu::cold, gnu::noinline]] void append(std::string& text, const Part& part) {
  if constexpr (std::is_arithmetic_v<Part>) {
    char digits[32];
    if constexpr (std::is_integral_v<Part> && std::is_signed_v<Part>) {
      std::snprintf(digits, sizeof(digits), "%lld", static_cast<long long>(part));
    } else if constexpr (std::is_integral_v<Part>) {
      std::snprintf(digits, sizeof(digits), "%llu", static_cast<unsigned long long>(part));
    } else {
      std::snprintf(digits, sizeof(digits), "%g", static_cast<double>(part));
    }
    text += digits;
  } else if constexpr (std::is_same_v<Part, DType>) {
    text += to_string(part);
  } else {
    text += part;
  }
}

/// An error of the host's, on its way back through a kernel.
struct HostError {
  OarlockError* error;
};

inline void check(OarlockError* error) {
  if (error != nullptr) throw HostError{error};
}

/// For the exception that is being handled.
[[gnu::cold, gnu::noinline]] inline OarlockError* current_error(const OarlockHost* host) noexcept {
  try {
    throw;
  } catch (const HostError& passed) {
    return passed.error;
  } catch (const ValueError& error) {
    return host->error(OARLOCK_VALUE_ERROR, error.what());
  } catch (const TypeError& error) {
    return host->error(OARLOCK_TYPE_ERROR, error.what());
  } catch (const MemoryError& error) {
    return host->error(OARLOCK_MEMORY_ERROR, error.what());
  } catch (const DeviceError& error) {
    return host->error(OARLOCK_DEVICE_ERROR, error.what());
  } catch (const SingularMatrixError& error) {
    return host->error(OARLOCK_SINGULAR_MATRIX_ERROR, error.what());
  } catch (const std::invalid_argument& error) {
    return host->error(OARLOCK_VALUE_ERROR, error.what());
  } catch (const std::bad_alloc&) {
    return host->error(OARLOCK_MEMORY_ERROR, "out of memory");
  } catch (const std::exception& error) {
    return host->error(OARLOCK_OTHER_ERROR, error.what());
  } catch (const std::string& text) {
    return host->error(OARLOCK_OTHER_ERROR, text.c_str());
  } catch (const char* text) {
    return host->error(OARLOCK_OTHER_ERROR, text);
  } catch (...) {
    return host->error(OARLOCK_OTHER_ERROR, "something was thrown that is no std::exception");
  }
}

template <class Work>
OarlockError* guarded(const OarlockHost* host, const Work& work) noexcept {
  try {
    work();
    return nullptr;
  } catch (...) {
    return current_error(host);
  }
}

}  // namespace detail

/// Throws, with a message joined from strings, numbers and types. The host adds the operator's
/// name.
template <class Kind = ValueError, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  std::string text;
  (detail::append<std::decay_t<const Parts>>(text, parts), ...);
  throw Kind(text);
}

}  // namespace oarlock::extension
