// Tying an operator to its derivatives, by the names in their definitions.
#include <algorithm>
#include <array>

#include "base/message.h"
#include "core/contract.h"

namespace oarlock {
namespace {

/// The functions of one term that every framework supplies to formulas.
constexpr std::array<std::string_view, 11> kFormulaFunctions{
    "adjoint",   "conj",       "each", "finite", "half_lower", "hermitian",
    "imaginary", "norm_slope", "ones", "total",  "trace"};

class Wiring {
 public:
  Wiring(const Contract& op, bool is_backward, std::span<const Contract> all)
      : op_(op), is_backward_(is_backward), all_(all) {}

  void connect(Derivative& derivative) const {
    if (derivative.op.empty()) return;
    const std::optional<size_t> place = place_of(all_, derivative.op);
    if (!place) {
      fail(op_.name, "its ", is_backward_ ? "backward" : "forward-mode", " operator, ",
           derivative.op, ", is not defined");
    }
    const Contract& other = all_[*place];
    for (const Operand& input : other.inputs) {
      derivative.sources.push_back(source(other.name, input.name));
    }
    for (const Operand& output : other.outputs) {
      derivative.targets.push_back(target(other.name, output.name));
    }
    for (const AttributeSlot& slot : other.attributes) {
      const std::optional<size_t> own = place_of(op_.attributes, slot.name);
      if (!own || op_.attributes[*own].kind != slot.kind ||
          op_.attributes[*own].is(trait::kList) != slot.is(trait::kList)) {
        fail(other.name, "the attribute ", slot.name, " must be one of ", op_.name,
             "'s, and of the same type");
      }
      derivative.attributes.push_back(*own);
    }
  }

  [[nodiscard]] Derivative::Formula formula(const std::string& name,
                                            const std::string& text) const {
    const std::optional<Expression> term = parse_expression(text);
    if (!term) {
      fail(op_.name, "the formula '", text, "' must be up to ", kLongestExpression,
           " characters of names, whole numbers, + - * / @, brackets and calls");
    }
    Derivative::Formula made{target(op_.name, name), *term, {}};
    find_sources(made.term, made.sources);
    if ((is_backward_ ? op_.inputs[made.target] : op_.outputs[made.target - op_.inputs.size()])
            .is(trait::kList)) {
      fail(op_.name, name, " is a list, which a formula cannot give");
    }
    const size_t first_seed = op_.inputs.size() + op_.outputs.size();
    if (std::ranges::none_of(made.sources, [=](size_t place) { return place >= first_seed; })) {
      fail(op_.name, "the formula for ", name, " uses no gradient or tangent");
    }
    return made;
  }

 private:
  static std::optional<size_t> after(std::string_view prefix, const std::vector<Operand>& all,
                                     std::string_view name) {
    return name.starts_with(prefix) ? place_of(all, name.substr(prefix.size())) : std::nullopt;
  }

  [[nodiscard]] size_t source(std::string_view who, std::string_view name) const {
    if (const auto input = place_of(op_.inputs, name)) return *input;
    if (const auto output = place_of(op_.outputs, name)) return op_.inputs.size() + *output;
    std::optional<size_t> seed =
        is_backward_ ? after("grad_", op_.outputs, name) : after("tangent_", op_.inputs, name);
    if (is_backward_ && name == "grad") seed = 0;
    if (seed) return op_.inputs.size() + op_.outputs.size() + *seed;
    fail(who, "the input ", name, " must be named for an input or output of ", op_.name, ", or be ",
         is_backward_ ? concat("grad or grad_", op_.outputs[0].name, " for an output's gradient")
                      : "tangent_ and then an input");
  }

  [[nodiscard]] size_t target(std::string_view who, std::string_view name) const {
    const std::optional<size_t> place =
        is_backward_ ? after("d", op_.inputs, name) : after("tangent_", op_.outputs, name);
    if (place) return *place + (is_backward_ ? 0 : op_.inputs.size());
    fail(who, "the output ", name, " must be named ",
         is_backward_ ? "d and then an input" : "tangent_ and then an output", " of ", op_.name);
  }

  /// Each array's name becomes its place among `sources`, and an attribute a call with no terms.
  void find_sources(Expression& term, std::vector<size_t>& sources, bool is_passed = false) const {
    using enum Expression::Kind;
    const auto attribute = term.kind == kName ? place_of(op_.attributes, term.word) : std::nullopt;
    if (attribute) {
      const AttributeSlot& slot = op_.attributes[*attribute];
      require_plain(term, !slot.is(trait::kList) && slot.kind != AttributeSlot::Kind::kText);
      term.kind = kCall;
      return;
    }
    if (term.kind == kName) {
      term.number = std::ssize(sources);
      const size_t place = sources.emplace_back(source(op_.name, term.word));
      require_plain(term,
                    is_passed || place >= op_.inputs.size() ||
                        !op_.inputs[place].is(trait::kPattern | trait::kPackable | trait::kList));
    } else if (term.kind == kCall) {
      const size_t count = term.terms.size();
      const std::optional<size_t> other = place_of(all_, term.word);
      if (other ? all_[*other].inputs.size() != count
                : count != 1 || std::ranges::count(kFormulaFunctions, term.word) == 0) {
        fail(op_.name, "a formula calls ", term.word, " with ", count,
             " terms, but there is no such function or operator");
      }
      term.number = other ? 1 : 0;
    }
    for (Expression& inner : term.terms) {
      const size_t before = sources.size();
      find_sources(inner, sources, term.kind == kCall && term.number == 1);
      if (term.kind == kCall && sources.size() == before) {
        fail(op_.name, "a formula calls ", term.word, " with a number, but must pass it arrays");
      }
    }
  }

  void require_plain(const Expression& term, bool is_plain) const {
    if (is_plain) return;
    fail(op_.name, "a formula does arithmetic on ", term.word, ", which may be no array or number");
  }

  const Contract& op_;
  bool is_backward_;
  std::span<const Contract> all_;
};

}  // namespace

void resolve_derivatives(Contract& op, std::span<const Contract> all) {
  Wiring(op, /*is_backward=*/true, all).connect(op.backward);
  Wiring(op, /*is_backward=*/false, all).connect(op.forward_mode);
  for (const auto& [name, text] : op.formulas) {
    const bool is_backward = !name.starts_with("tangent_");
    Derivative& derivative = is_backward ? op.backward : op.forward_mode;
    derivative.formulas.push_back(Wiring(op, is_backward, all).formula(name, text));
  }
}

}  // namespace oarlock
