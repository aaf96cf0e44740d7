// What Oarlock throws. A message names the operator, the argument, what was expected and what came.
#pragma once

#include <stdexcept>

#include "oarlock/export.h"

namespace oarlock {

class OARLOCK_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A wrong shape or value.
class OARLOCK_API ValueError : public Error {
 public:
  using Error::Error;
};

/// A wrong element type, or the wrong kind of argument.
class OARLOCK_API TypeError : public Error {
 public:
  using Error::Error;
};

/// An allocation that the machine refused. The message gives its size.
class OARLOCK_API MemoryError : public Error {
 public:
  using Error::Error;
};

/// A matrix with no inverse. The message gives its place in the batch.
class OARLOCK_API SingularMatrixError : public Error {
 public:
  using Error::Error;
};

/// Data on a device that cannot run the call, or a device that is missing or has failed.
class OARLOCK_API DeviceError : public Error {
 public:
  using Error::Error;
};

/// An extension that does not build or load.
class OARLOCK_API BuildError : public Error {
 public:
  using Error::Error;
};

}  // namespace oarlock
