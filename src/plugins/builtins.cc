// The built-in operators and back ends, and the registries that plug-ins make of them.
#include "plugins/builtins.h"

#include <algorithm>
#include <atomic>

#include "backends/cpu/backends.h"
#include "ops/kit/builtins.h"
#include "ops/kit/request.h"
#include "plugins/definitions.h"
#include "plugins/host.h"

namespace oarlock {
namespace {

struct Defined {
  Defined() {
    OarlockLibrary library;
    Builtins ops(&plugins::host(), &library);
    define_all(ops);
    if (library.mistake) std::rethrow_exception(library.mistake);
    for (auto& [name, native] : ops.natives) {
      Contract& op = library.definitions.find(name);
      op.dtypes = native.dtypes;
      op.rule = native.rule;
      op.cases = native.cases;
      op.flops = native.flops;
      for (const OptIn& opt_in : op.opt_ins) {
        if (!opt_in.is_permission) native.skips.push_back(opt_in.name);
      }
      for (const DType dtype : op.dtypes) {
        reference.kernels.push_back({name, dtype, native.reference, native.skips});
      }
    }
    operators = library.definitions.take_operators();
  }

  std::vector<Operator> operators;
  Backend reference{.name = "reference", .kernels = {}};
};

const Defined& defined() {
  static const auto& all = *new Defined;
  return all;
}

Registry make_registry() {
  std::vector<Backend> backends = cpu::tuned_backends();
  backends.push_back(defined().reference);
  return {defined().operators, std::move(backends)};
}

/// None is ever destroyed, as another thread may be in a call, even when the process exits.
struct Generation {
  Registry registry;
  const Generation* older;
};

std::atomic<const Generation*>& newest_generation() {
  static std::atomic<const Generation*> newest(new Generation{make_registry(), nullptr});
  return newest;
}

}  // namespace

const std::vector<Operator>& builtin_operators() {
  return defined().operators;
}

const Registry& registry() {
  return newest_generation().load()->registry;
}

void add_backend(Backend backend) {
  const Generation* older = newest_generation();
  std::vector<Backend> backends = older->registry.backends();
  const auto is_rival = [&](const Backend& other) { return other.device == backend.device; };
  const auto place = std::find_if(backends.begin(), backends.end(), is_rival);
  backends.insert(place, std::move(backend));
  newest_generation() = new Generation{{older->registry.operators(), std::move(backends)}, older};
}

}  // namespace oarlock
