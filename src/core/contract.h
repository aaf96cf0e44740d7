// An operator's definition, as data. extension.h's Definition fills it in, for built-in operators
// and users' alike, and `resolve` then turns each name that it holds into a place.
#pragma once

#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/expression.h"
#include "oarlock/extension/traits.h"
#include "oarlock/operator.h"

namespace oarlock {

namespace trait = extension::trait;
using detail::Call;
using detail::Contract;

/// A size that an operator's inputs share, such as the head size.
struct Dimension {
  std::string name;
  std::string meaning = "size";
  int64_t limit = std::numeric_limits<int64_t>::max();
};

/// One size of a shape.
struct Size {
  std::string text;
  /// Its place among the dimensions, if it is just one of those.
  int dimension = -1;
  /// Nothing, for "?".
  std::optional<Expression> expression{};
};

/// What inputs, outputs and attributes have in common.
struct Declared {
  [[nodiscard]] bool is(uint32_t any_of) const { return (traits & any_of) != 0; }

  std::string name;
  uint32_t traits = 0;
};

/// An input or an output.
struct Operand : Declared {
  [[nodiscard]] int rank() const { return static_cast<int>(sizes.size()); }
  /// Whether it is one of the inputs that set the call's type.
  [[nodiscard]] bool has_calls_type() const;
  /// As an output, in a call of this type.
  [[nodiscard]] DType type_in(DType call) const;

  std::vector<Size> sizes{};
  /// How many of those, from the first, may be left out.
  int leading = 0;
  /// Whether any number of batch dimensions come before them.
  bool stacked = false;
  /// Whether the shape says nothing.
  bool any_shape = false;
  std::optional<DType> dtype{};
  /// The input whose shapes it has, if any, and its place or else -1.
  std::string model_name{};
  int like = -1;
};

struct AttributeSlot : Declared {
  /// The numbers are the places of Attribute's alternatives. Their lists come 4 later.
  enum class Kind { kFloat = 1, kText, kBool, kInteger };

  Kind kind = Kind::kFloat;
  /// What a kernel gets if it is left out.
  Attribute fallback{};
  std::vector<std::string> choices{};
};

/// Something about a call that a kernel gets only if it says that it accepts it.
struct OptIn {
  enum class Kind { kInput, kNoInput, kAttribute, kOfRule };

  std::string name;
  std::string meaning;
  bool is_permission = false;
  Kind kind = Kind::kOfRule;
  size_t place = 0;
  /// For an attribute. Without one, any but the default.
  std::optional<std::string> value{};
};

/// One mode of differentiation. Its sources are places in a row: the call's inputs, its outputs,
/// and then the seeds, which are the outputs' gradients or the inputs' tangents. Its targets are
/// the places in that row of what the results are derivatives for.
struct Derivative {
  struct Formula {
    size_t target;
    Expression term;
    std::vector<size_t> sources;
  };

  /// The operator that computes it, if any does. These three go by its inputs, attributes and
  /// outputs.
  std::string op;
  std::vector<size_t> sources{};
  std::vector<size_t> attributes{};
  std::vector<size_t> targets{};
  /// Terms that are added to its results.
  std::vector<Formula> formulas{};
};

struct Case;

struct detail::Contract {
  /// The input that says what shape an operand has: the one that it is like, or else itself.
  [[nodiscard]] const Operand& model_of(const Operand& operand) const {
    return operand.like < 0 ? operand : model_of(inputs[operand.like]);
  }

  std::string name;
  std::string doc{};
  std::vector<DType> dtypes{};
  std::vector<Dimension> dimensions{};
  std::vector<Operand> inputs{};
  std::vector<AttributeSlot> attributes{};
  std::vector<Operand> outputs{};
  std::vector<OptIn> opt_ins{};
  /// What the notation cannot say. It follows that, reads no values, and may refuse the call,
  /// settle its type, its attributes and its results' types, or name an opt-in that it uses.
  std::function<void(Call&)> rule{};
  /// Whether the rule may make anything of any size, so that tracers must not vary the sizes.
  bool rule_sets_sizes = false;
  Derivative backward{};
  Derivative forward_mode{};
  /// As they were given: each is a derivative's name and a term of it.
  std::vector<std::pair<std::string, std::string>> formulas{};
  /// The floating-point operations in a call's matrix products, for profilers.
  double (*flops)(const Call&) = nullptr;
  /// A built-in operator's table, which makes its cases for one type, one at a time.
  void (*cases)(std::string_view op, DType, const std::function<void(const Case&)>&) = nullptr;
};

/// Sets an operand's sizes from a text such as "..., N, 3".
void read_shape(std::string_view text, Operand& operand);

/// Such as "[H, Lq, D]", with the first `omitted` dimensions left out.
std::string spell_shape(const Operand& operand, int omitted = 0);

/// Each form that it may have, such as "[B, N] or [N]".
std::string spell_shapes(const Operand& operand);

/// Throws if the definition cannot work.
void resolve(Contract& op);

/// Likewise for its derivatives, given the operators that were defined with it.
void resolve_derivatives(Contract& op, std::span<const Contract> all);

/// The place of the operand or attribute of this name, if there is one.
template <class All>
std::optional<size_t> place_of(const All& all, std::string_view name) {
  for (size_t place = 0; place < all.size(); ++place) {
    if (all[place].name == name) return place;
  }
  return std::nullopt;
}

}  // namespace oarlock
