// What a framework must know of a call without running it, all of which the definition says: the
// outputs' shapes in its own symbols, how to map the call over a batch, and how to differentiate
// it.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cmath>

#include "core/call.h"
#include "python/arguments.h"
#include "python/arrays.h"
#include "python/bindings.h"

namespace oarlock::python {
namespace {

/// Division rounds down in sizes, and not in formulas.
template <bool kFloors>
nb::object combine(char sign, const nb::object& left, const nb::object& right) {
  if (sign == '+' || sign == '-') return sign == '+' ? left + right : left - right;
  if (sign == '/') return kFloors ? left.floor_div(right) : left / right;
  return sign == '*' ? left * right : left.attr("__matmul__")(right);
}

/// The contract sees a guess at each size that is a symbol, and the symbols are then put back.
class Trace {
 public:
  Trace(BoundOperator bound, const nb::tuple& values, nb::handle unwanted, nb::handle guess)
      : op_(*bound.op),
        values_(values),
        call_(op_,
              ArgumentReader(op_, op_.rule_sets_sizes ? nb::handle(&PyLong_Type) : guess)
                  .require(values, unwanted),
              /*is_traced=*/true) {}

  /// Each wanted result's type, shape, and whether that is open.
  [[nodiscard]] nb::list outputs() const {
    nb::list rows;
    for (const Result& result : call_.results) {
      if (!result.is_wanted) continue;
      rows.append(
          nb::make_tuple(to_string(result.type.dtype), shape_of(result), result.type.is_open));
    }
    return rows;
  }

  /// For each input, the type that a number there has as an array. That is its own, unless a
  /// built-in rule promotes it: to the type of the output which is like it or, where no output is
  /// like an input, to that of the first.
  [[nodiscard]] std::vector<std::string> number_types() const {
    const Result& first = call_.results.at(0);
    std::vector types(op_.inputs.size(), to_string(first.model ? call_.dtype : first.type.dtype));
    for (const Result& result : call_.results) {
      if (result.model) types[result.model.place] = to_string(result.type.dtype);
    }
    for (size_t place = 0; place < types.size() && (!op_.rule || op_.rule_sets_sizes); ++place) {
      const auto* given = std::get_if<AnyArray>(&call_.arguments.inputs[place]);
      if (given != nullptr) types[place] = to_string(given->dtype());
    }
    return types;
  }

  /// None, unless one call can do the work of many, which differ in the inputs that are `mapped`.
  /// Otherwise, for each input the rank that an example is widened to before it gains the new
  /// dimension, or None to leave it; and the size that the new one is merged with, or else None.
  [[nodiscard]] nb::object fold(const std::vector<bool>& mapped) const {
    const auto is_whole = [this](const Result& each) {
      // What is like an input that broadcasts along the batch is a sum along it.
      const bool sums =
          merges() && each.model && op_.inputs[each.model.place].is(trait::kBroadcasts);
      return !each.is_wanted || (is_batched(*each.operand) && !sums);
    };
    if (op_.rule_sets_sizes || call_.draws() || !std::ranges::all_of(call_.results, is_whole)) {
      return nb::none();
    }
    nb::list ranks;
    for (int place = 0; const Operand& input : op_.inputs) {
      const bool is_held = input.is(trait::kPattern | trait::kPackable);
      const bool moves = is_batched(input) && item_count(call_.arguments.inputs[place]) > 0;
      if (moves ? is_held && !serves_any_batch(place) : mapped[place]) return nb::none();
      const Operand& model = op_.model_of(input);
      const int rank = model.rank() + (model.stacked ? call_.shapes.stack().size() : 0);
      ranks.append(moves && !is_held ? nb::cast(rank) : nb::none());
      ++place;
    }
    return nb::make_tuple(ranks,
                          merges() ? size(call_.shapes.origin(op_.inputs[0], 0)) : nb::none());
  }

  [[nodiscard]] nb::int_ flops() const {
    return nb::int_(nb::float_(std::round(op_.flops(call_))));
  }

 private:
  [[nodiscard]] bool merges() const { return op_.inputs[0].is(trait::kBatched); }

  [[nodiscard]] bool is_batched(const Operand& given) const {
    const Operand& operand = op_.model_of(given);
    if (!merges()) return operand.stacked;
    return operand.leading > 0 && operand.sizes[0].dimension == op_.inputs[0].sizes[0].dimension;
  }

  /// A pattern cannot be repeated along a batch, so it must have none of its own.
  [[nodiscard]] bool serves_any_batch(int place) const {
    const Operand& input = op_.inputs[place];
    return input.is(trait::kPattern) && input.is(trait::kBroadcasts) &&
           call_.shapes.shape({place}).size() <= input.rank() - (merges() ? 1 : 0);
  }

  [[nodiscard]] nb::object symbols_of(Given given) const {
    nb::object value = values_[given.place];
    if (given.item >= 0) value = value[given.item];
    return nb::isinstance<nb::tuple>(value) ? nb::object(value[1])
                                            : to_tuple(call_.shapes.shape(given));
  }

  [[nodiscard]] nb::object size(const Expression& expression) const {
    const auto value_of = [this](const Expression& term) -> nb::object {
      return term.owner ? nb::object(symbols_of(term.owner)[term.axis]) : nb::cast(term.number);
    };
    return evaluate(expression, value_of, combine<true>);
  }

  [[nodiscard]] nb::object shape_of(const Result& result) const {
    const Operand& output = *result.operand;
    const Dims& shape = result.type.shape;
    if (op_.rule_sets_sizes || (output.any_shape && !result.model)) return to_tuple(shape);
    if (result.model) return nb::tuple(symbols_of(result.model));
    nb::list sizes;
    for (int axis = 0; axis < shape.size(); ++axis) {
      const int full = axis + call_.shapes.omitted(output);
      const bool is_declared = full < shape.size() - output.rank() ||
                               output.sizes[axis - shape.size() + output.rank()].expression;
      sizes.append(is_declared && shape[axis] >= 0 ? size(call_.shapes.origin(output, full))
                                                   : nb::cast(shape[axis]));
    }
    return nb::tuple(sizes);
  }

  const Contract& op_;
  nb::tuple values_;
  Call call_;
};

/// `values` are those of its sources. `apply` takes a name, whether that is an operator's, and
/// terms.
nb::object evaluate_formula(const Expression& formula, const nb::list& values, nb::handle apply) {
  const auto value_of = [&](const Expression& term) -> nb::object {
    if (term.kind == Expression::Kind::kNumber) return nb::cast(term.number);
    if (term.kind == Expression::Kind::kName) return values[term.number];
    nb::list terms;
    for (const Expression& inner : term.terms) {
      terms.append(evaluate_formula(inner, values, apply));
    }
    return apply(term.word, term.number != 0, terms);
  };
  return evaluate(formula, value_of, combine<false>);
}

nb::tuple describe(const Derivative& derivative) {
  nb::list formulas;
  for (const Derivative::Formula& each : derivative.formulas) {
    formulas.append(nb::make_tuple(each.target, each.sources, each.term));
  }
  return nb::make_tuple(derivative.op, derivative.sources, derivative.attributes,
                        derivative.targets, formulas);
}

}  // namespace

void bind_tracing(nb::module_& module, nb::class_<BoundOperator>& operators) {
  nb::class_<Trace>(module, "Trace")
      .def(nb::init<BoundOperator, const nb::tuple&, nb::handle, nb::handle>())
      .def("outputs", &Trace::outputs)
      .def("number_types", &Trace::number_types)
      .def("fold", &Trace::fold)
      .def("flops", &Trace::flops);
  nb::class_<Expression>(module, "Formula").def("evaluate", evaluate_formula);
  operators.def("counts_flops", [](BoundOperator self) { return self.op->flops != nullptr; });
  operators.def("backward", [](BoundOperator self) { return describe(self.op->backward); });
  operators.def("forward_mode", [](BoundOperator self) { return describe(self.op->forward_mode); });
}

}  // namespace oarlock::python
