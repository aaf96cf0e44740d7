#include "plugins/errors.h"

#include <memory>

#include "base/message.h"

namespace oarlock::plugins {

void raise(std::string_view who, OarlockError* error) {
  if (error == nullptr) return;
  const std::unique_ptr<OarlockError> owned(error);
  if (owned->thrown) std::rethrow_exception(owned->thrown);
  const std::string& text = owned->message;
  switch (owned->kind) {
    case OARLOCK_VALUE_ERROR:
      fail<ValueError>(who, text);
    case OARLOCK_TYPE_ERROR:
      fail<TypeError>(who, text);
    case OARLOCK_MEMORY_ERROR:
      throw MemoryError(text);  // allocating_for names the operator.
    case OARLOCK_DEVICE_ERROR:
      fail<DeviceError>(who, text);
    case OARLOCK_SINGULAR_MATRIX_ERROR:
      fail<SingularMatrixError>(who, text);
    default:
      fail<Error>(who, text);
  }
}

void pass_on(OarlockError* error) {
  if (error != nullptr) throw OarlockError(*std::unique_ptr<OarlockError>(error));
}

}  // namespace oarlock::plugins
