// How an operator is defined: its contract, as data, and the form of its kernels.
#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <variant>
#include <vector>

#include "oarlock/any_array.h"
#include "oarlock/export.h"
#include "oarlock/packed_weight.h"
#include "oarlock/pattern.h"
#include "oarlock/tensor.h"

namespace oarlock {

/// A size that an operator's arguments share, such as the head size.
struct Dimension {
  std::string name;     ///< "D"
  std::string meaning;  ///< "head size", for messages
  int64_t limit = std::numeric_limits<int64_t>::max();
  bool is_batch = false;  ///< Slices along it are independent, so a bridge may map over it.
};

/// An input or an output. Its shape is a list of dimensions by name, which makes the shape rule
/// data: each size of an output is a size of an input.
struct Operand {
  enum class Kind {
    kValues,   ///< a tensor of the call's element type, which is the first input's
    kMask,     ///< a tensor of booleans, or of integers read as such
    kPattern,  ///< a Pattern
    kWeight,   ///< as kValues, or a PackedWeight of that type
    kReals,    ///< an output of that type or, if it is complex, of its parts' type
    kCodes,    ///< an output of int32
    kAny,      ///< an AnyArray, in an operator that has a rule
  };

  std::string name;
  std::vector<std::string> dims;
  Kind kind = Kind::kValues;
  /// How many leading dimensions go when the first input leaves its own out.
  int leading = 0;
  /// Whether those may also be left out, or be 1, by themselves.
  bool broadcasts = false;
  bool optional = false;
  /// Whether any number of batch dimensions come before `dims`. They are the first input's.
  bool stacked = false;
};

/// Wrapped, so that a tensor becomes an Input in one way alone.
struct AnyArrayInput {
  AnyArray array;
};

/// An argument. The empty state is an optional one left out.
using Input = std::variant<std::monostate, TensorView, Pattern, PackedWeight, AnyArrayInput>;
using Attribute = std::variant<std::monostate, double, std::string>;

/// An attribute in a definition. Any may be left out.
struct AttributeSlot {
  enum class Kind {
    kReal,  ///< a number that is finite in the call's element type
    kText,
  };

  std::string name;
  Kind kind = Kind::kReal;
};

/// A call's inputs and attributes, in the order of the definition.
struct Arguments {
  std::vector<Input> inputs;
  std::vector<Attribute> attributes;
};

struct TensorType {
  DType dtype;
  Dims shape;
  Storage storage = Storage::kDense;
};

struct CallTypes {
  DType dtype;  ///< the one that picks the kernel
  std::vector<TensorType> outputs;
};

struct Operator {
  std::string name;
  std::vector<DType> dtypes;
  std::vector<Dimension> dimensions;
  std::vector<Operand> inputs;
  std::vector<AttributeSlot> attributes;
  std::vector<Operand> outputs;
  /// What the names cannot say, such as one size dividing another. It throws, and reads no values.
  void (*check)(const Operator&, const Arguments&) = nullptr;
  /// The operator that gives the gradients, if there is one.
  std::string backward{};
  /// Whether integers and booleans may stand for float64. That type's kernels convert them.
  bool promotes_integers = false;
  /// Takes the place of the dimensions' names, for operands that broadcast, promote or are sparse.
  /// It throws what does not fit, and reads no array's values.
  CallTypes (*rule)(const Operator&, const Arguments&) = nullptr;
};

/// Holds the arguments to the contract, and says what the outputs will be. Reads no values.
OARLOCK_API std::vector<TensorType> infer_outputs(const Operator& op, const Arguments& arguments);

/// How many entries an output has may depend on the data, so the kernel allocates it.
struct RuledOutputs {
  CallTypes types;
  /// Empty, for the kernel to fill, or the caller's own, for it to write the values of.
  std::vector<AnyArray> arrays;
};

/// What a kernel gets: arguments that passed the contract. Every tensor has all its dimensions,
/// with broadcasting done by zero strides, and the last dimension of each output is contiguous.
struct KernelCall {
  Arguments arguments;
  std::vector<MutableTensorView> outputs;
  /// For an operator with a rule, whose arguments come as they were given, and `outputs` empty.
  RuledOutputs* ruled = nullptr;
};

struct Kernel {
  std::string op;
  DType dtype;
  void (*run)(const KernelCall&) = nullptr;
};

/// A set of kernels for one kind of device, such as "avx2" or "reference".
struct Backend {
  std::string name;
  Device::Kind device = Device::Kind::kCpu;
  std::vector<Kernel> kernels;
};

}  // namespace oarlock
