#include "core/attributes.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "base/message.h"
#include "core/floats.h"
#include "core/numbers.h"

namespace oarlock {
namespace {

/// In the order of Attribute's alternatives.
constexpr std::array kAttributeKinds{
    "missing",           "a real number",      "a string",
    "a boolean",         "an integer",         "a list of real numbers",
    "a list of strings", "a list of booleans", "a list of integers"};

std::string describe(const Attribute& given) {
  if (const auto* text = std::get_if<std::string>(&given)) return concat("'", *text, "'");
  if (const auto* number = std::get_if<double>(&given)) return concat(*number);
  return kAttributeKinds.at(given.index());
}

void check_text(const Contract& op, const AttributeSlot& slot, const std::string& text) {
  // A kernel would see only what comes before it.
  if (const size_t place = text.find('\0'); place != std::string::npos) {
    fail(op.name, slot.name, " has a NUL character at ", place, ", but must have none");
  }
  if (!slot.choices.empty() && std::ranges::count(slot.choices, text) == 0) {
    fail(op.name, slot.name, " is '", text, "', but must be one of ", join(slot.choices, ", "));
  }
}

}  // namespace

void settle_attribute(const Contract& op, const AttributeSlot& slot, Attribute& given,
                      DType dtype) {
  if (given.index() == 0 && slot.is(trait::kOptional)) {
    given = slot.fallback;
    return;
  }
  const size_t wanted = static_cast<size_t>(slot.kind) + (slot.is(trait::kList) ? 4 : 0);
  if (const auto* whole = std::get_if<int64_t>(&given); whole != nullptr && wanted == 1) {
    given = static_cast<double>(*whole);
  }
  if (given.index() != wanted) {
    fail<TypeError>(op.name, slot.name, " is ", describe(given), ", but must be ",
                    kAttributeKinds.at(wanted));
  }
  if (const auto* text = std::get_if<std::string>(&given)) check_text(op, slot, *text);
  if (const auto* texts = std::get_if<std::vector<std::string>>(&given)) {
    for (const std::string& text : *texts) {
      check_text(op, slot, text);
    }
  }
  const auto* number = std::get_if<double>(&given);
  if (number == nullptr || !slot.is(trait::kFinite)) return;
  const double largest = real_type(dtype) == kFloat64 ? std::numeric_limits<double>::max()
                                                      : std::numeric_limits<float>::max();
  if (!(std::abs(*number) <= largest)) {
    fail(op.name, slot.name, " is ", *number, ", but must be a finite ", sum_type(dtype));
  }
}

}  // namespace oarlock
