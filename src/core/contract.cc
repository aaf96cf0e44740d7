// Finding the mistakes in a definition when it loads, rather than in some later call.
#include "core/contract.h"

#include <algorithm>
#include <set>

#include "base/message.h"
#include "core/floats.h"
#include "core/numbers.h"

namespace oarlock {
namespace {

constexpr uint32_t kOtherTypes = trait::kPattern | trait::kAnyType | trait::kMask |
                                 trait::kIndices | trait::kSums | trait::kUnrounded | trait::kReal;
constexpr uint32_t kInputTraits =
    kOtherTypes | (trait::kOptional | trait::kList | trait::kPackable | trait::kAnyStorage |
                   trait::kBroadcasts | trait::kBatched | trait::kFromIntegers);
constexpr uint32_t kOutputTraits = trait::kSums | trait::kReal | trait::kInPlace;
constexpr uint32_t kAttributeTraits = trait::kOptional | trait::kList | trait::kFinite;

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  return text.substr(0, text.find_last_not_of(' ') + 1);
}

void require_name(const Contract& op, const char* what, const std::string& name) {
  if (is_name(name)) return;
  fail(op.name, "the name of ", what, " is '", name,
       "', but must be an identifier that starts with a letter");
}

template <class Named>
void check_declared(const Contract& op, const char* what, const std::vector<Named>& all,
                    uint32_t traits, std::set<std::string>& taken) {
  for (const Declared& each : all) {
    require_name(op, what, each.name);
    if (!taken.insert(each.name).second) fail(op.name, "the name ", each.name, " is used twice");
    if (each.is(~traits)) fail(op.name, each.name, " has a trait that ", what, " cannot have");
  }
}

std::optional<size_t> integer_attribute(const Contract& op, std::string_view name) {
  const std::optional<size_t> place = place_of(op.attributes, name);
  const bool is_integer = place && op.attributes[*place].kind == AttributeSlot::Kind::kInteger &&
                          !op.attributes[*place].is(trait::kList);
  return is_integer ? place : std::nullopt;
}

/// The place of the dimension, the attribute or the input that a term of a size refers to.
std::optional<size_t> place_of_term(const Contract& op, const Expression& term) {
  if (term.kind == Expression::Kind::kName) {
    if (const auto place = place_of(op.dimensions, term.word)) return place;
    const auto place = integer_attribute(op, term.word);
    return place ? std::optional(op.dimensions.size() + *place) : place;
  }
  const std::string& inner = term.terms[0].word;
  if (term.word == "sum" && is_own_to_item(inner)) return place_of(op.dimensions, inner);
  const auto input = place_of(op.inputs, inner);
  const bool fits = input && (term.word == "len" || term.word == "nnz") &&
                    op.inputs[*input].is(term.word == "len" ? trait::kList : trait::kPattern);
  return fits ? input : std::nullopt;
}

[[noreturn]] void refuse_size(const Contract& op, const std::string& text) {
  fail(op.name, "the size '", text, "' must be '?', or up to ", kLongestExpression,
       " characters of names, whole numbers, + - * /, brackets, sum(N[i]), len(list) and ",
       "nnz(pattern)");
}

void resolve_terms(const Contract& op, const Operand& operand, const Size& size, Expression& term) {
  using enum Expression::Kind;
  const bool is_call = term.kind == kCall;
  if (term.word == "@" || (is_call && term.terms[0].kind != kName)) refuse_size(op, size.text);
  if (term.kind == kNumber) return;
  if (term.kind == kSign) {
    resolve_terms(op, operand, size, term.terms[0]);
    return resolve_terms(op, operand, size, term.terms[1]);
  }
  if (is_own_to_item(term.word)) {
    fail(op.name, operand.name, "'s shape uses ", term.word, ", but outside a list that must be ",
         "sum(", term.word, ")");
  }
  const std::optional<size_t> place = place_of_term(op, term);
  if (!place) {
    fail(op.name, operand.name, "'s shape uses ", term.word,
         is_call ? concat("(", term.terms[0].word, ")") : "",
         ", but that is neither an input's size nor an integer attribute");
  }
  term.number = static_cast<int64_t>(*place);
}

void resolve_sizes(const Contract& op, Operand& operand) {
  for (Size& size : operand.sizes) {
    if (size.text == "?") continue;
    size.expression = parse_expression(size.text);
    if (!size.expression) refuse_size(op, size.text);
    if (size.dimension < 0) resolve_terms(op, operand, size, *size.expression);
    if (const auto place = place_of(op.dimensions, size.text)) {
      size.expression->number = size.dimension = static_cast<int>(*place);
    } else if (&size - operand.sizes.data() < operand.leading) {
      fail(op.name, "the size '", size.text, "?' must be the name of an input's size, and then ?");
    }
  }
}

/// A name in an input's shape is a dimension, unless it is an integer attribute.
void declare_dimensions(Contract& op) {
  std::set<std::string> named;
  for (Operand& input : op.inputs) {
    for (Size& size : input.sizes) {
      const std::string& name = size.text;
      const bool is_own = input.is(trait::kList) && is_own_to_item(name);
      if (!is_own && (!is_name(name) || integer_attribute(op, name))) continue;
      if (!named.insert(name).second && is_own) {
        fail(op.name, "the size ", name, " is used twice; input_like makes two lists match");
      }
      if (!place_of(op.dimensions, name)) op.dimensions.push_back({name});
      size.dimension = static_cast<int>(*place_of(op.dimensions, name));
    }
  }
  for (const Dimension& described : op.dimensions) {
    if (!named.contains(described.name)) fail(op.name, "no input has the size ", described.name);
  }
}

/// `earlier` are the inputs that it may be like.
void resolve_model(const Contract& op, std::span<const Operand> earlier, Operand& operand) {
  if (operand.model_name.empty()) return;
  const std::optional<size_t> place = place_of(earlier, operand.model_name);
  if (!place || earlier[*place].is(trait::kPattern | trait::kPackable)) {
    fail(op.name, operand.name, " is like ", operand.model_name, ", which ",
         place ? "may be no array" : "is not an input before it");
  }
  const Operand& model = earlier[*place];
  operand.like = static_cast<int>(*place);
  operand.any_shape = true;
  operand.dtype = model.dtype;
  operand.traits = (operand.traits & ~trait::kList) |
                   (model.traits & (kOtherTypes | (trait::kList | trait::kFromIntegers)));
}

void resolve_opt_in(const Contract& op, OptIn& opt_in) {
  using enum OptIn::Kind;
  if (!opt_in.meaning.empty()) return;
  const size_t sign = opt_in.name.find('=');
  const std::string subject = opt_in.name.substr(0, sign);
  if (sign != std::string::npos) opt_in.value = opt_in.name.substr(sign + 1);
  bool is_known = false;
  if (const auto input = place_of(op.inputs, subject)) {
    is_known = op.inputs[*input].is(trait::kOptional) && opt_in.value.value_or("None") == "None" &&
               !opt_in.is_permission;
    opt_in.kind = opt_in.value ? kNoInput : kInput;
    opt_in.place = *input;
  } else if (const auto attribute = place_of(op.attributes, subject)) {
    const AttributeSlot& slot = op.attributes[*attribute];
    is_known = (!opt_in.value || std::ranges::count(slot.choices, *opt_in.value) > 0) &&
               (slot.is(trait::kOptional) || !opt_in.is_permission);
    opt_in.kind = kAttribute;
    opt_in.place = *attribute;
  }
  if (is_known) return;
  fail(op.name, "the opt-in '", opt_in.name, "' must name ",
       opt_in.is_permission ? "an attribute that may be left out"
                            : "an optional input, perhaps with =None, or an attribute",
       ", perhaps with = and one of its choices");
}

}  // namespace

bool Operand::has_calls_type() const {
  return !dtype && !is(kOtherTypes);
}

DType Operand::type_in(DType call) const {
  if (is(trait::kSums | trait::kUnrounded)) return sum_type(call);
  return is(trait::kReal) ? real_type(call) : dtype.value_or(call);
}

void read_shape(std::string_view text, Operand& operand) {
  text = trimmed(text);
  if (text.starts_with('[') && text.ends_with(']')) text = trimmed(text.substr(1, text.size() - 2));
  operand.any_shape = text == "*";
  if (operand.any_shape || text.empty()) return;
  for (size_t first = 0; first <= text.size();) {
    const size_t end = std::min(text.find(',', first), text.size());
    const std::string_view size = trimmed(text.substr(first, end - first));
    const bool is_leading = size.size() > 1 && size.ends_with('?') && !operand.stacked &&
                            operand.leading == operand.rank();
    if (first == 0 && size == "...") {
      operand.stacked = true;
    } else {
      operand.sizes.push_back({std::string(size.substr(0, size.size() - (is_leading ? 1 : 0)))});
    }
    if (is_leading) ++operand.leading;
    first = end + 1;
  }
}

std::string spell_shape(const Operand& operand, int omitted) {
  const char* batch = operand.sizes.empty() ? "..." : "..., ";
  const auto text = [](const Size& size) { return size.text; };
  return concat("[", operand.stacked ? batch : "",
                join(std::span(operand.sizes).subspan(omitted), ", ", text), "]");
}

std::string spell_shapes(const Operand& operand) {
  std::string text = spell_shape(operand);
  for (int omitted = 1; omitted <= operand.leading; ++omitted) {
    text += concat(omitted == operand.leading ? " or " : ", ", spell_shape(operand, omitted));
  }
  return text;
}

void resolve(Contract& op) {
  require_name(op, "the operator", op.name);
  std::set<std::string> arguments;
  std::set<std::string> results;
  check_declared(op, "an input", op.inputs, kInputTraits, arguments);
  check_declared(op, "an attribute", op.attributes, kAttributeTraits, arguments);
  check_declared(op, "an output", op.outputs, kOutputTraits, results);
  if (op.outputs.empty()) fail(op.name, "the operator has no output");
  if (op.dtypes.empty()) fail(op.name, "the operator has no kernel");

  declare_dimensions(op);
  for (Operand& input : op.inputs) {
    resolve_model(op, {op.inputs.data(), &input}, input);
    if (input.is(trait::kList) &&
        input.is(trait::kPattern | trait::kPackable | trait::kAnyStorage)) {
      fail(op.name, input.name, " is a list, which holds only dense arrays");
    }
    if (input.is(trait::kAnyStorage) && input.leading > 0) {
      fail(op.name, input.name, " may be sparse, so none of its dimensions may be left out");
    }
    if (input.is(trait::kBatched) && (&input != op.inputs.data() || input.leading == 0)) {
      fail(op.name, input.name,
           " is batched, so it must come first, and start with a size like B?");
    }
    resolve_sizes(op, input);
  }
  for (Operand& output : op.outputs) {
    if (output.stacked && std::ranges::none_of(op.inputs, &Operand::stacked)) {
      fail(op.name, output.name, "'s shape starts with '...', but no input's does");
    }
    if (output.is(trait::kInPlace) && (op.outputs.size() > 1 || arguments.contains(output.name))) {
      fail(op.name, output.name,
           " works in place, so it must be the only output, and its name no argument's");
    }
    resolve_model(op, op.inputs, output);
    resolve_sizes(op, output);
    const bool is_open = (output.any_shape && output.like < 0) ||
                         std::ranges::count(output.sizes, "?", &Size::text) > 0;
    op.rule_sets_sizes |= op.rule && is_open;
  }
  for (OptIn& opt_in : op.opt_ins) {
    resolve_opt_in(op, opt_in);
  }
}

}  // namespace oarlock
