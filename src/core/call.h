// A call that has passed its operator's contract: what a rule, and then a kernel, is given.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "core/contract.h"
#include "core/shapes.h"

namespace oarlock {

/// An output, or one tensor of an output that is a list.
struct Result {
  const Operand* operand;
  /// The input that it is like, if any.
  Given model;
  TensorType type;
  bool is_wanted;
  /// Whether the kernel leaves it out, which it may if it is not wanted.
  bool is_skipped = false;
  /// The caller's own array, if there is one. Whatever else `array` becomes is copied to it.
  const AnyArray* given = nullptr;
  /// What the kernel wrote. It sets this itself, or else asks for `memory`.
  std::optional<AnyArray> array{};
};

/// Whether the kernel leaves this output out of a call that does not want it.
bool can_skip(const Kernel& kernel, const Operand& output);

class detail::Call {
 public:
  /// Throws unless the arguments fit. In a traced call, an array may stand for a pattern.
  Call(const Contract& contract, Arguments given, bool is_traced = false);

  /// Runs the first kernel that accepts it. Each wanted result then has its array.
  void run(std::span<const Backend> backends, std::span<const AnyArray> outputs = {});

  /// The first of the opt-ins in use that a kernel needs to accept and does not, or null.
  [[nodiscard]] const OptIn* unaccepted_by(const Kernel& kernel) const;

  /// Whether it has a seed, so that what it draws depends on the place in a batch.
  [[nodiscard]] bool draws() const { return place_of(op.attributes, "seed") && has("seed"); }

  // By their names in the definition. To a kernel, each input that must be dense has all its
  // dimensions, with zero strides where it broadcasts.

  /// Whether an input or an attribute is there, or whether an output is to be written.
  [[nodiscard]] bool has(std::string_view name) const;

  /// Null unless it is a T: an AnyArray, a Pattern or a PackedWeight.
  template <class T>
  [[nodiscard]] const T* find(std::string_view name) const {
    return std::get_if<T>(&arguments.inputs[place(op.inputs, name)]);
  }
  [[nodiscard]] const AnyArray& array(std::string_view name) const { return *find<AnyArray>(name); }
  [[nodiscard]] const TensorView& input(std::string_view name) const {
    return array(name).values();
  }
  /// Null if it was left out.
  [[nodiscard]] const TensorView* optional_input(std::string_view name) const {
    const auto* given = find<AnyArray>(name);
    return given != nullptr ? &given->values() : nullptr;
  }

  [[nodiscard]] int64_t size(std::string_view name) const {
    return shapes.size(place(op.dimensions, name));
  }

  template <class T>
  [[nodiscard]] std::optional<T> attribute(std::string_view name) const {
    const T* value = std::get_if<T>(&arguments.attributes[place(op.attributes, name)]);
    return value != nullptr ? std::optional(*value) : std::nullopt;
  }

  [[nodiscard]] Result& result(std::string_view name);
  [[nodiscard]] MutableTensorView output(std::string_view name) { return memory(result(name)); }
  /// Where to write a dense result. It has all its dimensions, and the last is contiguous.
  [[nodiscard]] MutableTensorView memory(Result& own, bool row_major = false);

  // For a rule.

  void set_attribute(std::string_view name, Attribute value);
  void use(std::string_view opt_in) { opt_ins.push_back(&op.opt_ins[place(op.opt_ins, opt_in)]); }

  /// The type that an input's kernel gets it in.
  [[nodiscard]] DType converted_type(const Operand& operand, DType given) const;

  const Contract& op;
  /// Both lists are whole, and attributes have their defaults.
  Arguments arguments;
  Shapes shapes;
  /// The one that picks the kernel.
  DType dtype;
  Device device;
  std::vector<Result> results;
  /// Those that it uses.
  std::vector<const OptIn*> opt_ins;

 private:
  template <class Named>
  [[nodiscard]] size_t place(const std::vector<Named>& all, std::string_view name) const {
    const std::optional<size_t> found = place_of(all, name);
    return found ? *found : refuse_name(name);
  }
  [[noreturn]] size_t refuse_name(std::string_view name) const;

  [[nodiscard]] const TensorView* tensor(Given given) const;
  [[nodiscard]] DType type_of(Given given) const;
  void complete_arguments();
  void check_kind(int place, bool is_traced) const;
  void check_device(Given given);
  void check_own_type(Given given);
  void require_calls_type(Given given, DType own) const;
  void check_derived_type(Given given) const;
  void add_results(const Operand& output);
  void find_opt_ins();
  [[nodiscard]] const Kernel& choose_kernel(std::span<const Backend> backends) const;
  void prepare_for(const Kernel& kernel);

  /// The inputs that settled the device and the type.
  Given placed_;
  Given typed_;
  /// The memory of inputs that were converted.
  std::vector<Tensor> copies_;
};

}  // namespace oarlock
