// Binding a definition's names to the sizes of a call's inputs.
#pragma once

#include <span>
#include <string>

#include "base/fixed_list.h"
#include "core/contract.h"

namespace oarlock {

/// Calls `visit` with each input that is there, and with each tensor of a list.
template <class Visit>
void for_each_given(const std::vector<Input>& inputs, const Visit& visit) {
  for (int place = 0; place < std::ssize(inputs); ++place) {
    const auto* list = std::get_if<TensorList>(&inputs[place]);
    if (list == nullptr && inputs[place].index() != 0) visit(Given{place});
    for (int item = 0; list != nullptr && item < std::ssize(list->tensors); ++item) {
      visit(Given{place, item});
    }
  }
}

/// How many tensors a list has, 0 for an input that was left out, and otherwise 1.
int item_count(const Input& input);

class Shapes {
 public:
  /// Both must outlive it.
  Shapes(const Contract& op, const Arguments& arguments)
      : op_(op), arguments_(arguments), bindings_(op.dimensions.size()) {}

  /// Throws unless the inputs, whose kinds have been checked, have the definition's shapes.
  void bind();

  /// Such as "xs[2]".
  [[nodiscard]] std::string name(Given given) const;
  [[nodiscard]] const Dims& shape(Given given) const;
  /// While a program is traced, an array stands for a pattern, whose sizes are not known.
  [[nodiscard]] bool is_unknown(Given given) const;

  [[nodiscard]] int64_t size(size_t dimension) const { return bindings_[dimension].size; }
  /// The batch dimensions that "..." stands for.
  [[nodiscard]] const Dims& stack() const { return stack_; }
  /// How many of its leading dimensions an output leaves out.
  [[nodiscard]] int omitted(const Operand& output) const {
    return std::min(omitted_.value_or(0), output.leading);
  }
  /// With every dimension, and -1 for a size that is open or unknown.
  [[nodiscard]] Dims full_shape(const Operand& operand) const;
  /// An operand's shape, with the call's own leading or batch dimensions.
  [[nodiscard]] Dims widened(const Operand& operand, const Dims& own) const;
  /// A size of the full shape, in numbers that say whose sizes they are, so that a tracer can use
  /// its symbols.
  [[nodiscard]] Expression origin(const Operand& operand, int axis) const;

 private:
  struct Binding {
    int64_t size = 1;
    Given first{};
    int axis = 0;
  };

  void check_likeness(Given given) const;
  void check_rank(Given given);
  void bind_stack(Given given);
  void bind_sizes(Given given);
  void check_expressions(Given given) const;
  [[nodiscard]] Expression size_at(Given given, int axis) const;
  [[nodiscard]] Expression in_numbers(const Expression& term) const;
  [[nodiscard]] Expression total(int place, int axis, int first, int end) const;
  [[nodiscard]] int64_t size_of(const Operand& operand, int axis) const;

  const Contract& op_;
  const Arguments& arguments_;
  FixedList<Binding, 8> bindings_;
  bool has_expressions_ = false;
  /// How many leading dimensions are left out, as the first input that has some and does not
  /// broadcast decides. Until then, it is the fewest so far.
  std::optional<int> omitted_;
  Given decider_;
  Dims stack_;
  /// The first input with batch dimensions, or the first whose own may not broadcast.
  Given stacked_;
};

}  // namespace oarlock
