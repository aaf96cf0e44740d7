#include "core/drivers.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>

#if !defined(_WIN32)
#include <unistd.h>
#endif

#include "base/memory.h"
#include "base/message.h"
#include "core/layout.h"
#include "core/numbers.h"
#include "oarlock/device.h"

namespace oarlock {
namespace {

/// Entries are only ever added, so reading takes no lock.
struct DriverEntry {
  std::unique_ptr<const Driver> driver;
  const DriverEntry* older;
  /// The process that first used the device.
  mutable std::atomic<int> process{0};
};

std::atomic<const DriverEntry*> newest_driver{nullptr};

template <class Matches>
const DriverEntry* find_entry(Matches matches) {
  const DriverEntry* entry = newest_driver;
  while (entry != nullptr && !matches(*entry->driver)) {
    entry = entry->older;
  }
  return entry;
}

const DriverEntry* entry_of(Device::Kind kind) {
  return find_entry([kind](const Driver& own) { return own.kind == kind; });
}

/// False in a child of the process that used the device, which lacks the runtime's threads.
bool claim([[maybe_unused]] const DriverEntry& entry) {
#if defined(_WIN32)
  return true;
#else
  int owner = 0;
  const int own = getpid();
  return entry.process.compare_exchange_strong(owner, own) || owner == own;
#endif
}

[[noreturn]] void refuse_unknown(std::string_view name) {
  std::string known;
  for (const Driver* driver : drivers()) {
    known += concat(", ", driver->name);
  }
  fail<DeviceError>("oarlock", "there is no device '", name, "', only cpu", known,
                    "; others need their plug-in");
}

const DriverEntry& usable_entry(Device device) {
  const DriverEntry* entry = entry_of(device.kind);
  if (entry == nullptr) refuse_unknown(kind_name(device.kind));
  const Driver& driver = *entry->driver;
  if (!claim(*entry)) {
    fail<DeviceError>(driver.name, "the device was used before a fork, which it does not survive; ",
                      "start child processes by spawning instead");
  }
  if (const int count = driver.count(); device.index < 0 || device.index >= count) {
    fail<DeviceError>(driver.name, "there is no device ", device, ", as this machine has ", count);
  }
  return *entry;
}

struct ChosenStream {
  Device device;
  void* stream = nullptr;
};

// A plain array, since MinGW runs the destructors of thread-local objects on freed memory.
thread_local std::array<ChosenStream, 64> chosen_streams;
thread_local Device current_device;

const Loan* loan_for(Device device) {
  const Loan* loan = Loan::newest();
  return loan != nullptr && loan->device == device ? loan : nullptr;
}

}  // namespace

CurrentDevice::CurrentDevice(Device device) : outer_(current_device) {
  if (!device.is_cpu()) {
    driver_ = usable_entry(device).driver.get();
    previous_ = driver_->make_current(device.index);
  }
  current_device = device;
}

CurrentDevice::~CurrentDevice() {
  const Device own = std::exchange(current_device, outer_);
  if (driver_ == nullptr || previous_ == own.index) return;
  try {
    static_cast<void>(driver_->make_current(previous_));
  } catch (const Error&) {
    return;  // The device is lost, which its next call reports.
  }
}

Device CurrentDevice::get() {
  return current_device;
}

void add_driver(std::unique_ptr<const Driver> driver) {
  const DriverEntry* taken = find_entry([&](const Driver& other) {
    return other.kind == driver->kind || other.name == driver->name;
  });
  if (taken != nullptr || driver->kind == Device::Kind::kCpu || driver->name == "cpu") {
    fail<BuildError>(driver->name, "the device's name or type is already that of '",
                     taken != nullptr ? taken->driver->name : "cpu",
                     "', which cannot be replaced while the process runs");
  }
  newest_driver = new DriverEntry{std::move(driver), newest_driver};
}

std::vector<const Driver*> drivers() {
  std::vector<const Driver*> all;
  for (const DriverEntry* entry = newest_driver; entry != nullptr; entry = entry->older) {
    all.push_back(entry->driver.get());
  }
  return all;
}

std::string kind_name(Device::Kind kind) {
  if (const DriverEntry* entry = entry_of(kind)) return entry->driver->name;
  switch (kind) {
    case Device::Kind::kCpu:
      return "cpu";
    case Device::Kind::kCuda:
      return "cuda";
    case Device::Kind::kOpenCl:
      return "opencl";
    case Device::Kind::kHip:
      return "hip";
  }
  return concat("DLPack device ", static_cast<int>(kind));
}

std::string to_string(Device device) {
  return device.is_cpu() ? "cpu" : concat(kind_name(device.kind), ":", device.index);
}

Device find_device(std::string_view name) {
  if (name == "cpu" || name == "cpu:0") return {};
  const size_t colon = name.find(':');
  const DriverEntry* entry =
      find_entry([&](const Driver& own) { return own.name == name.substr(0, colon); });
  if (entry == nullptr) refuse_unknown(name);
  Device device{entry->driver->kind};
  if (colon != std::string_view::npos) {
    const char* end = name.data() + name.size();
    const auto [stop, error] = std::from_chars(name.data() + colon + 1, end, device.index);
    if (stop != end || error != std::errc()) refuse_unknown(name);
  }
  usable_entry(device);
  return device;
}

bool handles_are_addresses(Device device) {
  const DriverEntry* entry = entry_of(device.kind);
  return entry == nullptr || entry->driver->handles_are_addresses;
}

bool survives(Device device) {
  const DriverEntry* entry = entry_of(device.kind);
  return entry == nullptr || claim(*entry);
}

std::shared_ptr<void> allocate_on(Device device, DType dtype, const Dims& shape) {
  const DriverEntry& entry = usable_entry(device);
  const int64_t bytes = bytes_for(element_count(shape), dtype.bytes());
  if (const Loan* loan = loan_for(device); loan != nullptr && loan->allocate && bytes > 0) {
    return {std::shared_ptr<void>(), loan->allocate(dtype, shape)};
  }
  void* stream = current_stream(device);
  return {entry.driver->allocate(device.index, std::max<int64_t>(bytes, 1), stream),
          [&entry, device, stream](void* handle) {
            if (claim(entry)) entry.driver->release(device.index, handle, stream);
          }};
}

void set_stream(Device device, void* stream) {
  if (device.is_cpu()) return;
  usable_entry(device);
  ChosenStream* free = nullptr;
  for (ChosenStream& chosen : chosen_streams) {
    if (chosen.device == device) chosen = {};
    if (chosen.stream == nullptr) free = &chosen;
  }
  if (free == nullptr) {
    fail<DeviceError>("set_stream", "a thread has streams on at most ", chosen_streams.size(),
                      " devices");
  }
  *free = {device, stream};
}

void* current_stream(Device device) {
  if (device.is_cpu()) return nullptr;
  const Driver& driver = *usable_entry(device).driver;
  if (const Loan* loan = loan_for(device)) {
    return loan->stream != nullptr ? loan->stream : driver.default_stream(device.index);
  }
  for (const ChosenStream& chosen : chosen_streams) {
    if (chosen.device == device && chosen.stream != nullptr) return chosen.stream;
  }
  return driver.default_stream(device.index);
}

void synchronize(Device device) {
  if (device.is_cpu()) return;
  usable_entry(device).driver->synchronize(device.index, current_stream(device));
}

Tensor as_tensor(const Elements& elements) {
  const Tensor* owner = elements.owner();
  const bool is_whole =
      owner != nullptr && owner->shape() == elements.shape() && is_row_major(elements);
  return is_whole ? *owner : to_device(elements, elements.device());
}

void copy_within_device(const TensorView& from, const MutableTensorView& to) {
  if (from.device().is_cpu()) return copy_elements(from, to);
  if (from.size() == 0) return;
  usable_entry(from.device()).driver->copy(from, to, current_stream(from.device()));
}

Tensor to_device(const TensorView& tensor, Device device) {
  const Device from = tensor.device();
  if (from.is_cpu() && device.is_cpu()) return converted(tensor, tensor.dtype());
  if (from != device) {
    if (!is_row_major(tensor)) return to_device(to_device(tensor, from), device);
    if (!from.is_cpu() && !device.is_cpu()) return to_device(to_device(tensor, {}), device);
  }
  const Device other = from.is_cpu() ? device : from;
  Tensor copy(tensor.dtype(), tensor.shape(), device);
  if (copy.size() > 0) usable_entry(other).driver->copy(tensor, copy, current_stream(other));
  return copy;
}

}  // namespace oarlock
