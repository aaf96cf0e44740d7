#include "plugins/values.h"

#include <algorithm>
#include <array>
#include <bit>
#include <memory>
#include <span>
#include <type_traits>

#include "base/message.h"
#include "core/drivers.h"

namespace oarlock::plugins {
namespace {

template <class Own, class Stored>
Attribute read_values(const OarlockAttribute& attribute) {
  const std::span values(static_cast<const Stored*>(attribute.values), attribute.count);
  if (attribute.is_list != 0) return std::vector<Own>(values.begin(), values.end());
  return static_cast<Own>(values[0]);
}

}  // namespace

OarlockTensor to_abi(const TensorView& view) {
  const bool is_address = view.device().is_cpu() || handles_are_addresses(view.device());
  return {.data = const_cast<void*>(is_address ? view.bytes() : view.handle()),
          .device = to_abi(view.device()),
          .ndim = view.rank(),
          .dtype = to_abi(view.dtype()),
          .shape = view.shape().begin(),
          .strides = view.strides().begin(),
          .byte_offset = is_address ? 0 : static_cast<uint64_t>(view.byte_offset())};
}

DType from_abi(std::string_view who, OarlockDType dtype) {
  const DType own{static_cast<DType::Kind>(dtype.code), dtype.bits};
  const bool is_known = dtype.code <= OARLOCK_BOOL && dtype.code != 3;
  if (is_known && dtype.lanes == 1 && dtype.bits >= 8 && std::has_single_bit(dtype.bits))
    return own;
  fail<TypeError>(who, "the type of code ", int{dtype.code}, ", ", int{dtype.bits}, " bits and ",
                  int{dtype.lanes}, " lanes is none that a tensor can have");
}

AttributeSlot from_abi(std::string_view who, const OarlockAttribute& attribute) {
  using enum AttributeSlot::Kind;
  constexpr std::array kKinds{kBool, kInteger, kFloat, kText};
  constexpr std::array kReaders{read_values<bool, int64_t>, read_values<int64_t, int64_t>,
                                read_values<double, double>, read_values<std::string, const char*>};
  const char* name = text_or_empty(attribute.name);
  if (attribute.type < 0 || attribute.type >= std::ssize(kKinds)) {
    fail(who, "the attribute ", name, " has the unknown type ", attribute.type);
  }
  const bool required = attribute.count < 0;
  if (!required && attribute.is_list == 0 && attribute.count != 1) {
    fail(who, "the attribute ", name, " has ", attribute.count, " defaults, but must have one");
  }
  const uint32_t traits =
      (required ? 0U : trait::kOptional) | (attribute.is_list != 0 ? trait::kList : 0U);
  return {{name, traits},
          kKinds[attribute.type],
          required ? Attribute() : kReaders[attribute.type](attribute)};
}

OarlockAttribute AttributeWriter::write(const AttributeSlot& slot, const Attribute& value) {
  constexpr std::array kTypes{OARLOCK_ATTRIBUTE_FLOAT, OARLOCK_ATTRIBUTE_STRING,
                              OARLOCK_ATTRIBUTE_BOOL, OARLOCK_ATTRIBUTE_INT};
  OarlockAttribute written{slot.name.c_str(), kTypes.at(static_cast<size_t>(slot.kind) - 1),
                           slot.is(trait::kList) ? 1 : 0, -1, nullptr};
  const auto point_to = [&]<class T>(auto first, auto last, std::type_identity<T>) {
    written.count = last - first;
    if constexpr (std::is_same_v<T, bool>) {
      written.values = flags_.emplace_front(first, last).data();
    } else if constexpr (std::is_same_v<T, std::string>) {
      std::vector<const char*>& texts = texts_.emplace_front();
      std::for_each(first, last, [&](const std::string& text) { texts.push_back(text.c_str()); });
      written.values = texts.data();
    } else {
      written.values = std::to_address(first);
    }
  };
  std::visit(
      [&]<class T>(const T& own) {
        if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, std::string>) {
          point_to(&own, &own + 1, std::type_identity<T>());
        } else if constexpr (!std::is_same_v<T, std::monostate>) {
          point_to(own.begin(), own.end(), std::type_identity<typename T::value_type>());
        }
      },
      value);
  return written;
}

}  // namespace oarlock::plugins
