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

struct VersionedTensor {
  static constexpr const char* kCapsuleName = "dltensor_versioned";
  static constexpr uint64_t kReadOnly = 1;

  uint32_t major = 1;
  uint32_t minor = 0;
  void* context;
  void (*release)(VersionedTensor*);
  uint64_t flags = 0;
  OarlockTensor tensor;
};

struct UnversionedTensor {
  static constexpr const char* kCapsuleName = "dltensor";

  OarlockTensor tensor;
  void* context;
  void (*release)(UnversionedTensor*);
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

/// Null if the capsule is of another form, or a consumer has renamed it to take its tensor.
template <class Managed>
Managed* opened(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, Managed::kCapsuleName) == 0) return nullptr;
  return static_cast<Managed*>(PyCapsule_GetPointer(capsule, Managed::kCapsuleName));
}

template <class Managed>
nb::object exported(const Elements& elements) {
  using Kept = std::pair<Elements, Managed>;
  auto kept = std::make_unique<Kept>(elements, Managed{});
  Managed& managed = kept->second;
  managed.tensor = plugins::to_abi(kept->first);
  managed.context = kept.get();
  managed.release = [](Managed* self) { delete static_cast<Kept*>(self->context); };
  nb::object capsule = nb::steal(PyCapsule_New(&managed, Managed::kCapsuleName, [](PyObject* own) {
    if (auto* untaken = opened<Managed>(own)) untaken->release(untaken);
  }));
  if (!capsule) nb::raise_python_error();
  std::ignore = kept.release();
  return capsule;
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

std::optional<Elements> view_of_capsule(std::string_view who, std::string_view name,
                                        nb::handle value) {
  const auto* versioned = opened<VersionedTensor>(value.ptr());
  const auto* plain = versioned != nullptr ? nullptr : opened<UnversionedTensor>(value.ptr());
  if (versioned != nullptr ? versioned->major != 1 : plain == nullptr) return std::nullopt;
  const OarlockTensor& given = versioned != nullptr ? versioned->tensor : plain->tensor;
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
  const MutableTensorView view(given.data, static_cast<int64_t>(given.byte_offset),
                               device_of(who, name, given.device), dtype, shape,
                               given.strides != nullptr ? Dims(std::span(given.strides, given.ndim))
                                                        : row_major_strides(shape));
  const bool is_read_only =
      versioned != nullptr && (versioned->flags & VersionedTensor::kReadOnly) != 0;
  return is_read_only ? Elements(TensorView(view)) : Elements(view);
}

nb::object to_capsule(const Elements& elements, bool has_version) {
  return has_version ? exported<VersionedTensor>(elements) : exported<UnversionedTensor>(elements);
}

std::optional<DType> dtype_named(std::string_view name) {
  for (const DType dtype : kNumberTypes) {
    if (to_string(dtype) == name) return dtype;
  }
  return std::nullopt;
}

}  // namespace oarlock::python
