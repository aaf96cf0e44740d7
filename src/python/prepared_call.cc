#include "python/prepared_call.h"

#include <algorithm>
#include <exception>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "base/memory.h"
#include "base/message.h"
#include "core/call.h"
#include "core/drivers.h"
#include "core/layout.h"
#include "python/narrowing.h"

namespace oarlock::python {
namespace {

struct Preparation {
  BoundOperator bound;
  Arguments outlines;
  std::vector<DType> output_dtypes;
  /// The PreparedCall, and each compiled program.
  int64_t holders = 1;
};

struct Preparations {
  std::mutex mutex;
  std::map<uint64_t, std::shared_ptr<Preparation>> by_token;
};

/// Never destroyed, as a program may still be running when the process exits.
Preparations& preparations() {
  static auto& all = *new Preparations;
  return all;
}

std::shared_ptr<const Preparation> find_preparation(uint64_t token) {
  const std::lock_guard lock(preparations().mutex);
  const auto found = preparations().by_token.find(token);
  if (found != preparations().by_token.end()) return found->second;
  fail("oarlock", "a compiled program runs only in the process that traced it");
}

Arguments with_memory(Arguments arguments, void* const* memory, Device device) {
  const auto filled = [&](const TensorView& view) {
    return TensorView(*memory++, 0, device, view.dtype(), view.shape(), view.strides());
  };
  for (Input& input : arguments.inputs) {
    if (auto* array = std::get_if<AnyArray>(&input)) *array = filled(array->values());
    if (auto* list = std::get_if<TensorList>(&input)) {
      for (TensorView& item : list->tensors) {
        item = filled(item);
      }
    }
  }
  return arguments;
}

void run_prepared(const Preparation& prepared, void* const* inputs, void* const* outputs,
                  Device device) {
  Call call(*prepared.bound.op, with_memory(prepared.outlines, inputs, device));
  std::vector<AnyArray> held;
  std::vector<AnyArray> written;
  for (const Result& result : call.results) {
    if (!result.is_wanted) continue;
    const DType dtype = prepared.output_dtypes.at(held.size());
    const Dims& shape = result.type.shape;
    const MutableTensorView view(*outputs++, 0, device, dtype, shape, row_major_strides(shape));
    if (device.is_cpu()) advise_huge_pages(view.handle(), view.size() * dtype.bytes());
    held.emplace_back(view);
    written.push_back(dtype == result.type.dtype ? held.back()
                                                 : Tensor(result.type.dtype, shape, device));
  }
  call.run(prepared.bound.backends(), written);
  for (size_t place = 0; place < held.size(); ++place) {
    const DType dtype = held[place].dtype();
    if (written[place].dtype() == dtype) continue;
    copy_within_device(narrowed(call.op.name, "the result", written[place].values(), dtype),
                       as_writable(held[place].values()));
  }
}

Loan::Allocate allocator_of(const ProgramPlace& place) {
  return [&place](DType dtype, const Dims& shape) {
    const int64_t bytes = element_count(shape) * dtype.bytes();
    void* memory = place.allocate(place.context, bytes);
    if (memory == nullptr) throw MemoryError(concat("cannot allocate ", bytes, " bytes"));
    return memory;
  };
}

}  // namespace

PreparedCall::PreparedCall(BoundOperator bound, const Arguments& outlines,
                           const std::vector<DType>& output_dtypes, uint64_t token)
    : token_(token) {
  Preparation prepared{bound, outlines, output_dtypes};
  const std::lock_guard lock(preparations().mutex);
  preparations().by_token[token] = std::make_shared<Preparation>(std::move(prepared));
}

PreparedCall::~PreparedCall() {
  count_holders(token_, -1);
}

void PreparedCall::count_holders(uint64_t token, int32_t change) noexcept {
  // It is freed after the lock is let go, which other programs need in order to run.
  std::shared_ptr<Preparation> dropped;
  const std::lock_guard lock(preparations().mutex);
  const auto found = preparations().by_token.find(token);
  if (found == preparations().by_token.end()) return;
  found->second->holders += change;
  if (found->second->holders > 0) return;
  dropped = std::move(found->second);
  preparations().by_token.erase(found);
}

const char* PreparedCall::run(uint64_t token, void* const* inputs, void* const* outputs,
                              const ProgramPlace* place) noexcept {
  thread_local std::string message;
  try {
    const Device device{static_cast<Device::Kind>(place->device.type), place->device.index};
    const Loan loan(device, place->stream, allocator_of(*place));
    run_prepared(*find_preparation(token), inputs, outputs, device);
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

}  // namespace oarlock::python
