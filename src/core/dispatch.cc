// Choosing a call's kernel, and bringing the arguments into the form that kernels count on.
#include <algorithm>

#include "base/float_modes.h"
#include "base/message.h"
#include "base/parallel.h"
#include "core/call.h"
#include "core/drivers.h"
#include "core/given_outputs.h"
#include "core/integers.h"
#include "core/layout.h"
#include "oarlock/device.h"

namespace oarlock {
namespace {

bool accepts(const Kernel& kernel, std::string_view opt_in) {
  return std::ranges::find(kernel.accepts, opt_in) != kernel.accepts.end();
}

bool has_contiguous_rows(const TensorView& view) {
  const int last = view.rank() - 1;
  return last < 0 || view.shape()[last] <= 1 || view.strides()[last] == 1;
}

/// Gives it every dimension. Single steps get strides of 0, whatever the caller's were.
template <class View>
void widen(const Shapes& shapes, const Operand& operand, View& view) {
  if (operand.leading > 0 || operand.is(trait::kBroadcasts) || has_single_steps(view.shape())) {
    view = broadcast_to(view, shapes.widened(operand, view.shape()));
  }
}

}  // namespace

bool can_skip(const Kernel& kernel, const Operand& output) {
  return accepts(kernel, output.name + "=None");
}

const OptIn* Call::unaccepted_by(const Kernel& kernel) const {
  for (const OptIn* opt_in : opt_ins) {
    if (!opt_in->is_permission && !accepts(kernel, opt_in->name)) return opt_in;
  }
  return nullptr;
}

const Kernel& Call::choose_kernel(std::span<const Backend> backends) const {
  const auto kernel_of = [this](const Backend& backend) -> const Kernel* {
    for (const Kernel& kernel : backend.kernels) {
      if (kernel.dtype == dtype && kernel.op == op.name) return &kernel;
    }
    return nullptr;
  };
  const OptIn* lacking = nullptr;
  for (const Backend& backend : backends) {
    const Kernel* kernel = backend.device == device.kind ? kernel_of(backend) : nullptr;
    if (kernel != nullptr && (lacking = unaccepted_by(*kernel)) == nullptr) return *kernel;
  }
  std::vector<std::string> others;
  for (const Backend& backend : backends) {
    const Kernel* kernel = kernel_of(backend);
    const std::string name = kind_name(backend.device);
    if (kernel != nullptr && unaccepted_by(*kernel) == nullptr &&
        std::ranges::count(others, name) == 0) {
      others.push_back(name);
    }
  }
  fail<DeviceError>(
      op.name, placed_ ? shapes.name(placed_) : "the call", " is on ", device,
      lacking == nullptr
          ? concat(", which lacks this operator for ", dtype)
          : concat(", whose kernel for ", dtype, " does not accept ", lacking->name,
                   lacking->meaning.empty() ? "" : concat(" (", lacking->meaning, ")")),
      others.empty() ? "" : concat("; it runs on ", join(others, " and ")));
}

void Call::prepare_for(const Kernel& kernel) {
  for (const OptIn* opt_in : opt_ins) {
    if (accepts(kernel, opt_in->name)) continue;
    arguments.attributes[opt_in->place] = op.attributes[opt_in->place].fallback;
  }
  for (Result& each : results) {
    each.is_skipped = !each.is_wanted && can_skip(kernel, *each.operand);
  }
  for_each_given(arguments.inputs, [this](Given given) {
    const Operand& operand = op.inputs[given.place];
    if (tensor(given) == nullptr || operand.is(trait::kAnyStorage)) return;
    if (auto* array = std::get_if<AnyArray>(&arguments.inputs[given.place])) {
      if (array->is_number()) *array = to_device(array->values(), device);
    }
    auto& own = const_cast<TensorView&>(*tensor(given));
    if (const DType type = converted_type(operand, own.dtype()); type != own.dtype()) {
      own = copies_.emplace_back(with_index_type(op.name, operand.name, own, type));
    }
    widen(shapes, op.model_of(operand), own);
  });
}

MutableTensorView Call::memory(Result& own, bool row_major) {
  if (!own.array) {
    // One that is also an input must not be written while that is still to be read.
    const bool is_direct = own.given != nullptr && !own.operand->is(trait::kInPlace) &&
                           (row_major ? is_row_major : has_contiguous_rows)(own.given->values());
    is_direct ? own.array.emplace(*own.given)
              : own.array.emplace(Tensor(own.type.dtype, own.type.shape, device));
  }
  MutableTensorView view = as_writable(own.array->values());
  // No two elements may share a place, so what is like an input that broadcasts keeps its shape.
  const Operand& model = op.model_of(*own.operand);
  widen(shapes, model.is(trait::kBroadcasts) ? *own.operand : model, view);
  return view;
}

void Call::run(std::span<const Backend> backends, std::span<const AnyArray> outputs) {
  const StandardFloatModes modes;
  const Kernel& kernel = choose_kernel(backends);
  if (!outputs.empty()) take_given_outputs(*this, outputs);
  allocating_for(op.name, [&] {
    prepare_for(kernel);
    kernel.run(*this);
    stop_if_interrupted();  // A library's kernel may have ignored it, and its unfinished tasks.
    for (Result& each : results) {
      if (each.is_wanted && !each.array) {
        fail<Error>(op.name, "the kernel did not make ", each.operand->name,
                    ", whose size is up to it");
      }
      if (each.given != nullptr) deliver(op.name, each);
    }
  });
}

}  // namespace oarlock
