// The devices that plug-ins have brought: their memory, copies and streams.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "base/scoped.h"
#include "oarlock/any_array.h"

namespace oarlock {

/// One type of device. abi.h says what each function must do.
class Driver {
 public:
  Driver(std::string name, Device::Kind kind, bool handles_are_addresses)
      : name(std::move(name)), kind(kind), handles_are_addresses(handles_are_addresses) {}
  virtual ~Driver() = default;

  [[nodiscard]] virtual int count() const = 0;
  [[nodiscard]] virtual void* allocate(int index, int64_t bytes, void* stream) const = 0;
  virtual void release(int index, void* handle, void* stream) const = 0;
  [[nodiscard]] virtual void* default_stream(int index) const = 0;
  virtual void synchronize(int index, void* stream) const = 0;
  virtual void copy(const TensorView& from, const MutableTensorView& to, void* stream) const = 0;
  /// Gives the index that was current.
  [[nodiscard]] virtual int make_current(int index) const = 0;

  const std::string name;
  const Device::Kind kind;
  const bool handles_are_addresses;
};

/// Keeps it for good. Throws BuildError if its name or kind is taken. One thread at a time.
void add_driver(std::unique_ptr<const Driver> driver);

/// Newest first.
std::vector<const Driver*> drivers();

/// Such as "cuda", with no index.
std::string kind_name(Device::Kind kind);

bool handles_are_addresses(Device device);

/// Whether this process may use the device, which a child of one that did may not.
bool survives(Device device);

/// Makes a device this thread's current one while it lives, so that kernels are launched there.
class CurrentDevice {
 public:
  explicit CurrentDevice(Device device);
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;
  ~CurrentDevice();

  /// That of this thread's newest, or else the CPU.
  static Device get();

 private:
  Device outer_;
  const Driver* driver_ = nullptr;
  int previous_ = 0;
};

/// A framework's stream and memory, which serve this thread's calls on one device while it lives.
class Loan {
 public:
  /// For a row-major tensor that is not empty. The lender frees it, after the call.
  using Allocate = std::function<void*(DType dtype, const Dims& shape)>;

  /// What is null is the driver's own.
  Loan(Device device, void* stream, Allocate allocate)
      : device(device), stream(stream), allocate(std::move(allocate)) {}

  /// This thread's, or null.
  static const Loan* newest() { return Scoped<const Loan>::current(); }

  const Device device;
  void* const stream;
  const Allocate allocate;

 private:
  Scoped<const Loan> scope_{this};
};

/// Room for a row-major tensor, off the CPU.
std::shared_ptr<void> allocate_on(Device device, DType dtype, const Dims& shape);

/// The tensor that the elements are, or else a copy of them.
Tensor as_tensor(const Elements& elements);

/// Copies between views of one shape and type, with any strides, on one device.
void copy_within_device(const TensorView& from, const MutableTensorView& to);

}  // namespace oarlock
