#include "core/attributes.h"

#include <array>
#include <cmath>
#include <limits>

#include "base/message.h"
#include "core/floats.h"

namespace oarlock {
namespace {

/// In the order of Attribute's alternatives.
constexpr std::array kAttributeKinds{
    "missing",           "a real number",      "a string",
    "a boolean",         "an integer",         "a list of real numbers",
    "a list of strings", "a list of booleans", "a list of integers"};

size_t alternative_of(const AttributeSlot& slot) {
  constexpr std::array<size_t, 5> kSingles{1, 2, 1, 3, 4};
  return kSingles.at(static_cast<size_t>(slot.kind)) + (slot.is_list ? 4 : 0);
}

bool stands_for_float(const AttributeSlot& slot, const Attribute& given) {
  return alternative_of(slot) == 1 && std::holds_alternative<int64_t>(given);
}

std::string describe(const Attribute& given) {
  if (const auto* text = std::get_if<std::string>(&given)) return concat("'", *text, "'");
  if (const auto* number = std::get_if<double>(&given)) return concat(*number);
  return kAttributeKinds.at(given.index());
}

/// A kernel would see only what comes before it.
void refuse_nul(const Operator& op, const AttributeSlot& slot, const std::string& text) {
  if (const size_t place = text.find('\0'); place != std::string::npos) {
    fail(op.name, slot.name, " has a NUL character at ", place, ", but must have none");
  }
}

}  // namespace

void check_attribute(const Operator& op, const AttributeSlot& slot, const Attribute& given,
                     DType dtype) {
  if ((given.index() == 0 && !slot.required) || stands_for_float(slot, given)) return;
  if (given.index() != alternative_of(slot)) {
    fail<TypeError>(op.name, slot.name, " is ", describe(given), ", but must be ",
                    kAttributeKinds.at(alternative_of(slot)));
  }
  if (const auto* text = std::get_if<std::string>(&given)) refuse_nul(op, slot, *text);
  if (const auto* texts = std::get_if<std::vector<std::string>>(&given)) {
    for (const std::string& text : *texts) {
      refuse_nul(op, slot, text);
    }
  }
  const auto* number = std::get_if<double>(&given);
  if (number == nullptr || slot.kind != AttributeSlot::Kind::kReal) return;
  const double largest =
      dtype == kFloat64 ? std::numeric_limits<double>::max() : std::numeric_limits<float>::max();
  if (!(std::abs(*number) <= largest)) {
    fail(op.name, slot.name, " is ", *number, ", but must be a finite ", sum_type(dtype));
  }
}

void settle_attribute(const AttributeSlot& slot, Attribute& given) {
  if (given.index() == 0) given = slot.fallback;
  if (stands_for_float(slot, given)) given = static_cast<double>(std::get<int64_t>(given));
}

}  // namespace oarlock
