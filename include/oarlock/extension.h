// All that an extension or a device plug-in includes. It needs no library to link against.
// docs/extensions.md and docs/devices.md are its manual.
//
//   OARLOCK_EXTENSION(ops) {
//     ops.define("twice").input("x", "...").output("y", "...").kernel<float>(kCpu, twice);
//   }
#pragma once

#if __cplusplus < 202002L && !(defined(_MSVC_LANG) && _MSVC_LANG >= 202002L)
#error "oarlock/extension.h needs C++20"
#endif

#include <cstdint>
#include <initializer_list>
#include <string>
#include <type_traits>
#include <vector>

#include "oarlock/abi.h"
#include "oarlock/extension/call.h"
#include "oarlock/extension/errors.h"
#include "oarlock/extension/traits.h"
#include "oarlock/extension/views.h"

#if defined(__NVCC__)
// nvcc takes the T of `[]<class T>(const Call&)` for a mistake.
#pragma nv_diag_suppress 445
#endif

namespace oarlock::extension {

inline constexpr int32_t kCpu = OARLOCK_CPU;
inline constexpr int32_t kCuda = OARLOCK_CUDA;
inline constexpr int32_t kOpenCl = OARLOCK_OPENCL;
inline constexpr int32_t kHip = OARLOCK_HIP;

/// For a kernel that reads its inputs where they lie, instead of a row-major copy.
enum KernelFlags : uint32_t { kStrided = OARLOCK_KERNEL_STRIDED };

using Function = void (*)(const Call& call);

/// An operator, to add to for as long as its name lives. Python takes its inputs and then its
/// attributes, in the order added.
class Definition {
 public:
  Definition(const OarlockHost* host, OarlockLibrary* library, const char* name)
      : host_(host), library_(library), name_(name) {}

  /// Without T or a trait that says otherwise, an input or output has the call's type.
  template <class T = void>
  Definition& input(const char* name, const char* shape, InputFlags traits = {}) {
    return add(host_->add_input, name, shape, type_of<T>(), nullptr, traits);
  }

  template <class T = void>
  Definition& output(const char* name, const char* shape, InputFlags traits = {}) {
    return add(host_->add_output, name, shape, type_of<T>(), nullptr, traits);
  }

  /// With an earlier input's shape and type. If that is a list, so is this, of the same shapes.
  Definition& input_like(const char* name, const char* input, InputFlags traits = {}) {
    return add(host_->add_input, name, nullptr, {}, input, traits);
  }

  /// With an input's shape, type and storage. It is a list, or absent, if the input is.
  Definition& output_like(const char* name, const char* input) {
    return add(host_->add_output, name, nullptr, {}, input, {});
  }

  /// Says what a size of the inputs means, for messages, and how large it may be.
  Definition& size(const char* name, const char* meaning, int64_t limit = INT64_MAX) {
    detail::newer(host_, &OarlockHost::describe_size)(library_, name_, name, meaning, limit);
    return *this;
  }

  /// An attribute that has no default, and may be left out.
  template <class T>
  Definition& option(const char* name, InputFlags traits = {}) {
    return attribute<T>(name).with(kOptional | traits);
  }

  /// The values that an attribute of text may have.
  Definition& choices(const char* attribute, const std::vector<const char*>& values) {
    for (const char* value : values) {
      detail::newer(host_, &OarlockHost::add_choice)(library_, name_, attribute, value);
    }
    return *this;
  }

  /// One that callers must give. T is as in Call::attribute.
  template <class T>
  Definition& attribute(const char* name) {
    return add_attribute<T>(name, -1, nullptr);
  }

  template <class T>
  Definition& attribute(const char* name, const T& fallback) {
    if constexpr (detail::AttributeType<T>::kIsList) {
      std::vector<typename detail::AttributeType<T>::Stored> items;
      items.reserve(fallback.size());
      for (const auto& item : fallback) {
        items.push_back(stored(item));
      }
      return add_attribute<T>(name, static_cast<int64_t>(items.size()), items.data());
    } else {
      const typename detail::AttributeType<T>::Stored item = stored(fallback);
      return add_attribute<T>(name, 1, &item);
    }
  }

  template <class T>
  Definition& attribute(const char* name, std::initializer_list<T> fallback) {
    return attribute(name, std::vector<T>(fallback));
  }

  /// For what the shapes cannot say. It sees no values, and may throw, or call set_output.
  Definition& rule(Function function) {
    host_->set_rule(library_, name_, run, reinterpret_cast<void*>(function));
    return *this;
  }

  /// Names the operator that gives the gradients.
  Definition& backward(const char* name) {
    host_->set_backward(library_, name_, name);
    return *this;
  }

  /// Names the operator that gives the outputs' tangents from the inputs'.
  Definition& forward_mode(const char* name) {
    detail::newer(host_, &OarlockHost::set_forward_mode)(library_, name_, name);
    return *this;
  }

  /// Adds a term that needs no kernel to a derivative, such as "dx" or "tangent_y".
  Definition& formula(const char* derivative, const char* term) {
    detail::newer(host_, &OarlockHost::add_formula)(library_, name_, derivative, term);
    return *this;
  }

  /// Keeps some calls from every kernel that does not accept them: those with the input or
  /// attribute "name", with "name=value", or with "name=None". With a `meaning`, it is instead a
  /// name of its own, which the rule passes to Call::use.
  Definition& opt_in(const char* name, const char* meaning = "") {
    detail::newer(host_, &OarlockHost::add_opt_in)(library_, name_, name, meaning, 0);
    return *this;
  }

  /// As opt_in, for an attribute that a kernel is free to ignore. The others get its default.
  Definition& permission(const char* name) {
    detail::newer(host_, &OarlockHost::add_opt_in)(library_, name_, name, "", 1);
    return *this;
  }

  /// One kernel for each of `Types`, from a function of a Call, or from a lambda such as
  /// `[]<class T>(const Call& call) { ... }`. Neither may capture anything. It `accepts` some of
  /// the operator's opt-ins, and "y=None" if it can leave out an output y that nobody wants.
  template <class... Types, class Body>
  Definition& kernel(int32_t device, Body body, KernelFlags flags = {},
                     std::initializer_list<const char*> accepts = {}) {
    static_assert(sizeof...(Types) > 0, "name the kernel's types, as in kernel<float, double>");
    (kernel(device, kDTypeOf<Types>, function_for<Types>(body), flags, accepts), ...);
    return *this;
  }

  Definition& kernel(int32_t device, DType dtype, Function function, KernelFlags flags = {},
                     std::initializer_list<const char*> accepts = {}) {
    const OarlockKernel kernel{sizeof(kernel), device, detail::to_abi(dtype),
                               flags,          run,    reinterpret_cast<void*>(function)};
    host_->add_kernel(library_, name_, &kernel);
    for (const char* opt_in : accepts) {
      // A host that knows no opt-ins passes none.
      if (detail::has(host_, &OarlockHost::accept)) host_->accept(library_, opt_in);
    }
    return *this;
  }

 private:
  Definition& add(decltype(OarlockHost::add_input) adder, const char* name, const char* shape,
                  OarlockDType dtype, const char* like, InputFlags traits) {
    const uint32_t flags = traits & uint32_t{kOptional | kList};
    const OarlockOperand operand{sizeof(operand), name, shape, dtype, flags, like};
    adder(library_, name_, &operand);
    return flags == traits ? *this : with(traits);
  }

  Definition& with(InputFlags traits) {
    detail::newer(host_, &OarlockHost::set_traits)(library_, name_, traits);
    return *this;
  }

  static OarlockError* run(const OarlockCall* call) {
    return detail::guarded(call->host,
                           [call] { reinterpret_cast<Function>(call->context)(Call(*call)); });
  }

  template <class T, class Body>
  static Function function_for([[maybe_unused]] Body body) {
    if constexpr (std::is_convertible_v<Body, Function>) {
      return body;
    } else {
      static_assert(std::is_empty_v<Body>, "a kernel's lambda must capture nothing");
      return [](const Call& call) { Body().template operator()<T>(call); };
    }
  }

  template <class T>
  static constexpr OarlockDType type_of() {
    if constexpr (std::is_void_v<T>) {
      return {};
    } else {
      return detail::to_abi(kDTypeOf<T>);
    }
  }

  template <class T>
  static typename detail::AttributeType<T>::Stored stored(const T& item) {
    if constexpr (std::is_same_v<T, std::string>) {
      return item.c_str();
    } else {
      return static_cast<typename detail::AttributeType<T>::Stored>(item);
    }
  }

  template <class T>
  Definition& add_attribute(const char* name, int64_t count, const void* values) {
    using Type = detail::AttributeType<T>;
    const OarlockAttribute attribute{name, Type::kCode, Type::kIsList ? 1 : 0, count, values};
    host_->add_attribute(library_, name_, &attribute);
    return *this;
  }

  const OarlockHost* host_;
  OarlockLibrary* library_;
  const char* name_;
};

/// What an OARLOCK_EXTENSION block is given.
class Library {
 public:
  Library(const OarlockHost* host, OarlockLibrary* library) : host_(host), library_(library) {}

  /// `doc` starts the Python function's docstring.
  Definition define(const char* name, const char* doc = "") {
    host_->add_operator(library_, name, doc);
    return find(name);
  }

  /// An operator that this library has defined, or else a built-in one, to add kernels to.
  Definition find(const char* name) { return {host_, library_, name}; }

  /// A type of device. Driver has OarlockDriver's functions as static ones, which may throw.
  /// It need not have make_current.
  template <class Driver>
  void add_driver(const char* name, int32_t device) {
    using detail::guarded;
    using Host = const OarlockHost*;
    OarlockDriver driver{
        sizeof(driver),
        device,
        name,
        Driver::kHandlesAreAddresses ? 1 : 0,
        [](Host host, int32_t* count) { return guarded(host, [&] { *count = Driver::count(); }); },
        [](Host host, int32_t index, int64_t bytes, void* stream, void** handle) {
          return guarded(host, [&] { *handle = Driver::allocate(index, bytes, stream); });
        },
        [](int32_t index, void* handle, void* stream) noexcept {
          Driver::release(index, handle, stream);
        },
        [](Host host, int32_t index, void** stream) {
          return guarded(host, [&] { *stream = Driver::default_stream(index); });
        },
        [](Host host, int32_t index, void* stream) {
          return guarded(host, [&] { Driver::synchronize(index, stream); });
        },
        [](Host host, const OarlockTensor* from, const OarlockTensor* to, void* stream) {
          return guarded(host, [&] { Driver::copy(AnyView(*from), AnyView(*to), stream); });
        },
        nullptr};
    if constexpr (requires { Driver::make_current(0); }) {
      driver.make_current = [](Host host, int32_t index, int32_t* previous) {
        return guarded(host, [&] { *previous = Driver::make_current(index); });
      };
    }
    host_->add_driver(library_, &driver);
  }

 private:
  const OarlockHost* host_;
  OarlockLibrary* library_;
};

}  // namespace oarlock::extension

/// Starts the block that defines a library's operators. One source of each library has it.
// NOLINTBEGIN(bugprone-macro-parentheses): `name` is declared here.
#define OARLOCK_EXTENSION(name)                                                               \
  [[gnu::cold]] static void oarlock_define_with(::oarlock::extension::Library&);              \
  uint32_t oarlock_abi_version() {                                                            \
    return OARLOCK_ABI_VERSION;                                                               \
  }                                                                                           \
  OarlockError* oarlock_define(const OarlockHost* host, OarlockLibrary* library) {            \
    ::oarlock::extension::Library own(host, library);                                         \
    return ::oarlock::extension::detail::guarded(host, [&own] { oarlock_define_with(own); }); \
  }                                                                                           \
  static void oarlock_define_with([[maybe_unused]] ::oarlock::extension::Library& name)
// NOLINTEND(bugprone-macro-parentheses)
