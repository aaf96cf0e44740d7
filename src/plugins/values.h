// Types, tensors and attributes, to and from the structs of abi.h.
#pragma once

#include <forward_list>
#include <string_view>
#include <vector>

#include "core/contract.h"
#include "oarlock/abi.h"

namespace oarlock::plugins {

inline OarlockDType to_abi(DType dtype) {
  return {static_cast<uint8_t>(dtype.kind), dtype.bits, 1};
}

inline OarlockDevice to_abi(Device device) {
  return {static_cast<int32_t>(device.kind), device.index};
}

/// It points into `view`.
OarlockTensor to_abi(const TensorView& view);
OarlockTensor to_abi(TensorView&& view) = delete;

/// Throws, in the name of `who`, unless it is a type that a tensor can have.
DType from_abi(std::string_view who, OarlockDType dtype);

/// With its default, if it has one.
AttributeSlot from_abi(std::string_view who, const OarlockAttribute& attribute);

/// Holds what attributes point to, where their own memory will not do.
class AttributeWriter {
 public:
  /// It points into its arguments, too.
  OarlockAttribute write(const AttributeSlot& slot, const Attribute& value);

 private:
  std::forward_list<std::vector<int64_t>> flags_;
  std::forward_list<std::vector<const char*>> texts_;
};

inline const char* text_or_empty(const char* text) {
  return text != nullptr ? text : "";
}

}  // namespace oarlock::plugins
