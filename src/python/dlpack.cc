#include "python/dlpack.h"

#include <algorithm>
#include <array>
#include <memory>
#include <tuple>

#include "base/message.h"
#include "core/drivers.h"
#include "core/numbers.h"
#include "oarlock/abi.h"
#include "plugins/values.h"

namespace oarlock::python {

namespace nb = nanobind;

namespace {

// The form with no version, which every framework makes fastest. It has no read-only flag, and
// needs none: what comes in is only read, and what goes out may be written.
constexpr const char* kCapsuleName = "dltensor";

struct ManagedTensor {
  OarlockTensor tensor;
  void* context;
  void (*release)(ManagedTensor*);
};

struct ExportedTensor {
  Tensor owner;
  ManagedTensor managed{};
};

constexpr std::array kNumberTypes{kFloat32,
                                  kFloat64,
                                  kBFloat16,
                                  kFloat16,
                                  kComplex64,
                                  kComplex128,
                                  kBool,
                                  kInt32,
                                  kInt64,
                                  dtype_of<int8_t>(),
                                  dtype_of<int16_t>(),
                                  dtype_of<uint8_t>(),
                                  dtype_of<uint16_t>(),
                                  dtype_of<uint32_t>(),
                                  dtype_of<uint64_t>()};

/// A consumer renames the capsule, and then releases the tensor itself.
void release_unless_taken(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, kCapsuleName) == 0) return;
  auto* managed = static_cast<ManagedTensor*>(PyCapsule_GetPointer(capsule, kCapsuleName));
  managed->release(managed);
}

Device device_of(std::string_view who, std::string_view name, OarlockDevice given) {
  constexpr int32_t kPinnedForCuda = 3;
  constexpr int32_t kPinnedForHip = 11;
  constexpr int32_t kManagedByCuda = 13;
  if (given.type == OARLOCK_CPU || given.type == kPinnedForCuda || given.type == kPinnedForHip) {
    return {};
  }
  if (given.type != kManagedByCuda) return {static_cast<Device::Kind>(given.type), given.index};
  // DLPack gives managed memory the index 0, so only the array's own library knows its GPU.
  const Loan* loan = Loan::newest();
  if (loan != nullptr && loan->device.kind == Device::Kind::kCuda) return loan->device;
  fail<DeviceError>(who, name,
                    " is in CUDA's managed memory, but the call is not on one of its GPUs");
}

}  // namespace

std::optional<TensorView> view_of_capsule(std::string_view who, std::string_view name,
                                          nb::handle value) {
  if (PyCapsule_IsValid(value.ptr(), kCapsuleName) == 0) return std::nullopt;
  const OarlockTensor& given =
      static_cast<ManagedTensor*>(PyCapsule_GetPointer(value.ptr(), kCapsuleName))->tensor;
  const DType dtype{static_cast<DType::Kind>(given.dtype.code), given.dtype.bits};
  if (given.ndim > kMaxRank || given.dtype.lanes != 1 ||
      std::find(kNumberTypes.begin(), kNumberTypes.end(), dtype) == kNumberTypes.end() ||
      (reinterpret_cast<uintptr_t>(given.data) + given.byte_offset) % real_type(dtype).bytes() !=
          0) {
    return std::nullopt;
  }
  const Dims shape(std::span(given.shape, given.ndim));
  if (given.data == nullptr && std::find(shape.begin(), shape.end(), 0) == shape.end()) {
    fail<TypeError>(who, name, " is ", shape, ", but its DLPack data pointer is null; it must be ",
                    "a plain array with memory of its own, and not one that wraps another");
  }
  return TensorView(given.data, static_cast<int64_t>(given.byte_offset),
                    device_of(who, name, given.device), dtype, shape,
                    given.strides != nullptr ? Dims(std::span(given.strides, given.ndim))
                                             : row_major_strides(shape));
}

nb::object to_capsule(const Tensor& tensor) {
  auto exported = std::make_unique<ExportedTensor>(ExportedTensor{tensor});
  const Tensor& owner = exported->owner;
  exported->managed = {
      .tensor = {owner.handle(), plugins::to_abi(owner.device()), owner.rank(),
                 plugins::to_abi(owner.dtype()), owner.shape().begin(), owner.strides().begin(), 0},
      .context = exported.get(),
      .release = [](ManagedTensor* self) { delete static_cast<ExportedTensor*>(self->context); }};
  nb::object capsule =
      nb::steal(PyCapsule_New(&exported->managed, kCapsuleName, release_unless_taken));
  if (!capsule) nb::raise_python_error();
  std::ignore = exported.release();
  return capsule;
}

std::optional<DType> dtype_named(std::string_view name) {
  for (const DType dtype : kNumberTypes) {
    if (to_string(dtype) == name) return dtype;
  }
  return std::nullopt;
}

}  // namespace oarlock::python
