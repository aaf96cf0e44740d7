// What a kernel or a rule is given.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <type_traits>
#include <vector>

#include "oarlock/abi.h"
#include "oarlock/extension/errors.h"
#include "oarlock/extension/views.h"

namespace oarlock::extension {
namespace detail {

/// How an attribute of type T crosses abi.h.
template <class T>
struct AttributeType {
  static constexpr bool kIsList = false;
  static constexpr int32_t kCode = std::is_same_v<T, bool>       ? OARLOCK_ATTRIBUTE_BOOL
                                   : std::is_integral_v<T>       ? OARLOCK_ATTRIBUTE_INT
                                   : std::is_floating_point_v<T> ? OARLOCK_ATTRIBUTE_FLOAT
                                                                 : OARLOCK_ATTRIBUTE_STRING;
  using Item = T;
  using Stored =
      std::conditional_t<std::is_integral_v<T>, int64_t,
                         std::conditional_t<std::is_arithmetic_v<T>, double, const char*>>;
};

template <class T>
struct AttributeType<std::vector<T>> : AttributeType<T> {
  static constexpr bool kIsList = true;
};

template <class Item>
Item item_of(const OarlockAttribute& attribute, int64_t place) {
  const auto stored =
      static_cast<const typename AttributeType<Item>::Stored*>(attribute.values)[place];
  if constexpr (std::is_integral_v<Item>) {
    if (static_cast<int64_t>(static_cast<Item>(stored)) != stored ||
        (std::is_unsigned_v<Item> && stored < 0)) {
      fail(attribute.name, " is ", stored, ", but must fit in ", dtype_of<Item>());
    }
  }
  return static_cast<Item>(stored);
}

template <class Function>
bool has(const OarlockHost* host, Function OarlockHost::*function) {
  return reinterpret_cast<const char*>(&(host->*function)) <
         reinterpret_cast<const char*>(host) + host->size;
}

/// A function that the first hosts of this ABI version lacked.
template <class Function>
Function newer(const OarlockHost* host, Function OarlockHost::*function) {
  if (!has(host, function)) fail("the library was built for a newer Oarlock than this one");
  return host->*function;
}

}  // namespace detail

/// Arguments that passed the operator's definition, by their names in it.
class Call {
 public:
  explicit Call(const OarlockCall& call) : call_(&call) {}

  /// The type that picked the kernel.
  [[nodiscard]] DType dtype() const { return detail::from_abi(call_->dtype); }
  [[nodiscard]] OarlockDevice device() const { return call_->device; }

  /// Where to queue work on the device, as in `call.stream<cudaStream_t>()`.
  template <class Stream = void*>
  [[nodiscard]] Stream stream() const {
    return static_cast<Stream>(call_->stream);
  }

  /// Whether the input, the output or the attribute is there, and was not left out.
  [[nodiscard]] bool has(const char* name) const {
    for (int32_t place = 0; place < call_->num_attributes; ++place) {
      if (is_named(call_->attributes[place], name)) return call_->attributes[place].count >= 0;
    }
    for (int32_t place = 0; place < call_->num_inputs; ++place) {
      if (is_named(call_->inputs[place], name)) return call_->inputs[place].kind != OARLOCK_ABSENT;
    }
    const OarlockArgument& own = raw_output(name);
    // From a host that may skip outputs, one that is only still to allocate has a type.
    return own.kind != OARLOCK_ABSENT ||
           (detail::has(call_->host, &OarlockHost::accept) && own.dtype.bits != 0);
  }

  [[nodiscard]] AnyView input(const char* name) const { return tensor_of(raw_input(name)); }
  [[nodiscard]] AnyView output(const char* name) const { return tensor_of(raw_output(name)); }

  template <class T>
  [[nodiscard]] View<const T> input(const char* name) const {
    return View<const T>(input(name), name);
  }

  /// Its elements start with no particular value.
  template <class T>
  [[nodiscard]] View<T> output(const char* name) const {
    return View<T>(output(name), name);
  }

  [[nodiscard]] PatternView pattern(const char* name) const { return PatternView(raw_input(name)); }

  /// The tensors of a list, which is empty if it was left out.
  [[nodiscard]] std::vector<AnyView> inputs(const char* name) const {
    const OarlockArgument& list = raw_input(name);
    return {list.parts, list.parts + list.num_parts};
  }

  template <class T>
  [[nodiscard]] std::vector<View<const T>> inputs(const char* name) const {
    return views_of<const T>(raw_input(name));
  }

  template <class T>
  [[nodiscard]] std::vector<View<T>> outputs(const char* name) const {
    return views_of<T>(raw_output(name));
  }

  /// T is bool, an integer, a float, std::string, or a std::vector of one of those.
  template <class T>
  [[nodiscard]] T attribute(const char* name) const {
    using Type = detail::AttributeType<T>;
    const OarlockAttribute& given =
        find(call_->attributes, call_->num_attributes, "attribute", name);
    if (given.type != Type::kCode || (given.is_list != 0) != Type::kIsList || given.count < 0) {
      constexpr const char* kTypes[] = {"bool", "integer", "float", "string"};
      if (given.count < 0) fail<TypeError>(name, " is absent, but the kernel reads it");
      fail<TypeError>(name, " was defined as ", kTypes[given.type], given.is_list != 0 ? "s" : "",
                      ", but the kernel reads it as ", kTypes[Type::kCode],
                      Type::kIsList ? "s" : "");
    }
    if constexpr (Type::kIsList) {
      T items;
      for (int64_t place = 0; place < given.count; ++place) {
        items.push_back(detail::item_of<typename Type::Item>(given, place));
      }
      return items;
    } else {
      return detail::item_of<T>(given, 0);
    }
  }

  /// Calls `body(first, end)` for pieces of `grain` from 0 to `count`, on the host's threads. The
  /// pieces are the same for any number of threads. Each should take 10 microseconds or more.
  template <class Body>
  void parallel_for(int64_t count, int64_t grain, const Body& body) const {
    struct Loop {
      const OarlockHost* host;
      const Body& body;
    } loop{call_->host, body};
    const OarlockTask task = [](void* context, int64_t first, int64_t end) {
      const Loop& own = *static_cast<const Loop*>(context);
      // The body's stores cannot alias a copy of it, so its loops vectorise.
      const std::conditional_t<std::is_trivially_copyable_v<Body>, Body, const Body&> copy =
          own.body;
      return detail::guarded(own.host, [&] { copy(first, end); });
    };
    detail::check(call_->host->parallel_for(count, grain, task, &loop));
  }

  /// Memory on the call's device that starts with no particular value. The host frees it.
  template <class T>
  [[nodiscard]] View<T> scratch(int64_t count) const {
    const OarlockTensor* tensor = nullptr;
    detail::check(call_->host->scratch(call_, detail::to_abi(kDTypeOf<T>), count, &tensor));
    return View<T>(AnyView(*tensor));
  }

  /// In a kernel, makes an output whose shape was left open.
  template <class T>
  View<T> allocate(const char* name, const Shape& shape) const {
    set_output(name, shape, kDTypeOf<T>);
    return output<T>(name);
  }

  /// In a rule, settles an output. A size of -1 is still left to the kernel.
  void set_output(const char* name, const Shape& shape) const {
    set_output(name, shape, detail::from_abi(raw_output(name).dtype));
  }

  void set_output(const char* name, const Shape& shape, DType dtype) const {
    detail::check(call_->host->make_output(call_, output_place(name), detail::to_abi(dtype),
                                           static_cast<int32_t>(shape.size()), shape.data()));
  }

  /// In a rule, says that the call uses one of the operator's opt-ins.
  void use(const char* opt_in) const {
    detail::check(detail::newer(call_->host, &OarlockHost::use)(call_, opt_in));
  }

  // For arguments that may be packed weights or sparse arrays.

  [[nodiscard]] const OarlockArgument& raw_input(const char* name) const {
    return find(call_->inputs, call_->num_inputs, "input", name);
  }

  [[nodiscard]] const OarlockArgument& raw_output(const char* name) const {
    return find(call_->outputs, call_->num_outputs, "output", name);
  }

  void allocate_sparse(const char* name, DType index_type, int64_t entries) const {
    detail::check(call_->host->make_sparse_output(call_, output_place(name),
                                                  detail::to_abi(index_type), entries));
  }

  /// What `make` returns for the pattern or packed weight `name`. It is called once for each device
  /// and `kind`.
  template <class Make, class Plan = std::invoke_result_t<Make>>
  const Plan& plan(const char* name, int32_t kind, const Make& make) const {
    struct Job {
      const OarlockHost* host;
      const Make& make;
    } job{call_->host, make};
    const OarlockPlanner planner{[](const void* context, void** made) {
                                   const Job& own = *static_cast<const Job*>(context);
                                   return detail::guarded(own.host,
                                                          [&] { *made = new Plan(own.make()); });
                                 },
                                 [](void* made) { delete static_cast<Plan*>(made); }, &job};
    const void* found = nullptr;
    const auto input = static_cast<int32_t>(&raw_input(name) - call_->inputs);
    detail::check(call_->host->plan(call_, input, kind, &planner, &found));
    return *static_cast<const Plan*>(found);
  }

  struct Verdict {
    int32_t info;
    double rcond;
  };

  /// The CPU's inverse_ex of one row-major matrix of order n. Both pointers are the CPU's.
  [[nodiscard]] Verdict invert_on_host(DType dtype, int64_t n, const void* a, void* y) const {
    const auto invert = detail::newer(call_->host, &OarlockHost::invert);
    Verdict verdict{};
    detail::check(invert(detail::to_abi(dtype), n, a, y, &verdict.info, &verdict.rcond));
    return verdict;
  }

 private:
  template <class Named>
  static bool is_named(const Named& named, const char* name) {
    return std::strcmp(named.name, name) == 0;
  }

  template <class Named>
  static const Named& find(const Named* all, int32_t count, const char* what, const char* name) {
    for (int32_t place = 0; place < count; ++place) {
      if (is_named(all[place], name)) return all[place];
    }
    fail("the kernel asks for the ", what, " ", name, ", but the operator has none of that name");
  }

  static AnyView tensor_of(const OarlockArgument& argument) {
    if (argument.kind == OARLOCK_TENSOR) return AnyView(argument.parts[0]);
    fail<TypeError>(
        argument.name, argument.kind == OARLOCK_ABSENT ? " is absent" : " is no single array",
        ", but the kernel takes it for an array; an output of open shape needs allocate");
  }

  template <class T>
  static std::vector<View<T>> views_of(const OarlockArgument& argument) {
    std::vector<View<T>> views;
    views.reserve(argument.num_parts);
    for (int32_t place = 0; place < argument.num_parts; ++place) {
      views.emplace_back(AnyView(argument.parts[place]), argument.name);
    }
    return views;
  }

  [[nodiscard]] int32_t output_place(const char* name) const {
    return static_cast<int32_t>(&raw_output(name) - call_->outputs);
  }

  const OarlockCall* call_;
};

}  // namespace oarlock::extension
