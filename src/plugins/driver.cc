#include "plugins/driver.h"

#include "base/message.h"
#include "core/expression.h"
#include "plugins/errors.h"
#include "plugins/host.h"
#include "plugins/values.h"

namespace oarlock::plugins {
namespace {

class AbiDriver : public Driver {
 public:
  explicit AbiDriver(const OarlockDriver& table)
      : Driver(table.name, static_cast<Device::Kind>(table.device_type),
               table.handles_are_addresses != 0),
        table_(table) {}

  [[nodiscard]] int count() const override {
    int32_t count = 0;
    raise(name, table_.count(&host(), &count));
    return count;
  }

  [[nodiscard]] void* allocate(int index, int64_t bytes, void* stream) const override {
    void* handle = nullptr;
    try {
      raise(name, table_.allocate(&host(), index, bytes, stream, &handle));
    } catch (const MemoryError& error) {
      throw MemoryError(
          concat("cannot allocate ", bytes, " bytes on ", Device{kind, index}, ": ", error.what()));
    }
    return handle;
  }

  void release(int index, void* handle, void* stream) const override {
    table_.release(index, handle, stream);
  }

  [[nodiscard]] void* default_stream(int index) const override {
    void* stream = nullptr;
    raise(name, table_.default_stream(&host(), index, &stream));
    return stream;
  }

  void synchronize(int index, void* stream) const override {
    raise(name, table_.synchronize(&host(), index, stream));
  }

  void copy(const TensorView& from, const MutableTensorView& to, void* stream) const override {
    const TensorView target = to;
    const OarlockTensor ends[] = {to_abi(from), to_abi(target)};
    raise(name, table_.copy(&host(), &ends[0], &ends[1], stream));
  }

  [[nodiscard]] int make_current(int index) const override {
    int32_t previous = index;
    if (table_.make_current != nullptr) raise(name, table_.make_current(&host(), index, &previous));
    return previous;
  }

 private:
  OarlockDriver table_;
};

}  // namespace

std::unique_ptr<const Driver> make_driver(const OarlockDriver& table) {
  const char* name = text_or_empty(table.name);
  if (!is_name(name)) fail("add_driver", "the name '", name, "' must be an identifier");
  if (table.count == nullptr || table.allocate == nullptr || table.release == nullptr ||
      table.default_stream == nullptr || table.synchronize == nullptr || table.copy == nullptr) {
    fail(name,
         "the driver must have count, allocate, release, default_stream, synchronize and copy");
  }
  return std::make_unique<AbiDriver>(table);
}

}  // namespace oarlock::plugins
