"""Every private name of PyTorch's that Oarlock uses. A new release may need changes only here."""

from oarlock._libraries.versions import require_version

require_version("torch")

import operator
from typing import Any

import torch
from torch import _C
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

LIBRARY_FILE = _C.__file__
to_capsule, from_capsule = _C._to_dlpack_versioned, _C._from_dlpack

# What is watching or transforming calls.
count_dispatch_modes = _C._len_torch_dispatch_stack
without_dispatch_modes = _python_dispatch._disable_current_modes
has_function_mode = _C._is_torch_function_mode_enabled
is_any_autocast_on = _C._is_any_autocast_enabled
is_in_functorch = _C._are_functorch_transforms_active
without_functorch = _C._DisableFuncTorch
is_functorch_wrapper = _C._functorch.is_functorch_wrapped_tensor
is_vmap_wrapper = _C._functorch.is_batchedtensor
unwrap_functorch = _C._functorch.get_unwrapped
DispatchMode = _python_dispatch.TorchDispatchMode
writes_to_argument = operator.attrgetter("_schema.is_mutable")
check_in_program = torch._check
assert_in_program = torch._assert_async

# Autograd.
any_requires_grad = _C._any_requires_grad
below_autograd = _C._AutoDispatchBelowAutograd
KEYS_AFTER_AUTOGRAD = _C._after_autograd_keyset
saved_tensor_hooks = _C._autograd._top_saved_tensors_default_hooks
is_forward_grad_on = _C._is_fwd_grad_enabled
set_forward_grad = forward_ad._set_fwd_grad_enabled
running_task = _C._current_graph_task_id
running_node = _C._current_autograd_node
number_of_node = operator.methodcaller("_sequence_nr")
number_of_next_node = torch.autograd._get_sequence_nr

# A tensor's memory.
has_storage = _C._has_storage
is_lazy_zero = torch.Tensor._is_zerotensor
is_wrapper = operator.attrgetter("_python_dispatch")
make_wrapper = torch.Tensor._make_wrapper_subclass
NO_TORCH_FUNCTION = _C._disabled_torch_function_impl
COPY_OPERATOR = torch.ops.aten._to_copy
count_writes = operator.attrgetter("_version")
is_copy_on_write = _C._is_cow_tensor
clone_lazily = torch.Tensor._lazy_clone
raw_indices, raw_values = torch.Tensor._indices, torch.Tensor._values

PARAMETERS = "_parameters"
PRE_HOOKS = "_forward_pre_hooks"
NAME_METHOD = "_get_name"
CONVERSION_METHOD = "_apply"
SAVING_METHOD, LOADING_METHOD = "_save_to_state_dict", "_load_from_state_dict"
IS_ASSIGNING = "assign_to_params_buffers"


def is_transformed() -> bool:
    """Whether this is under `torch.func` or forward-mode derivatives."""
    return bool(is_in_functorch() or forward_ad._current_level >= 0)


def without_tangent(tensor: torch.Tensor) -> Any:
    """It keeps those of outer transforms. `unpack_dual` has no rule for vmap."""
    if not is_vmap_wrapper(tensor):
        return forward_ad.unpack_dual(tensor).primal
    level = _C._functorch.maybe_get_level(tensor)
    inner, axis = _C._functorch._unwrap_batched(tensor, level)
    return _C._functorch._add_batch_dim(without_tangent(inner), axis, level)


def is_exporting() -> bool:
    """In PyTorch 2.10, `torch.compiler.is_exporting()` is true under `torch.compile` too.

    That release's private flag tells them apart. Later ones need no flag.
    """
    return bool(
        torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)
    )


def is_tracing() -> bool:
    """Whether a program is being recorded, in which whatever we read now would be a constant."""
    recorder = _C._TorchDispatchModeKey.PROXY
    return bool(
        torch.jit.is_tracing()
        or _C._get_dispatch_mode(recorder)
        or torch._ops._get_dispatch_mode_pre_dispatch(recorder)
    )


def count_holders(tensor: torch.Tensor) -> tuple[int, int]:
    """Of the tensor, and of its storage."""
    return tensor._use_count(), _C._storage_Use_Count(tensor.untyped_storage()._cdata)


def flop_counting_mode() -> Any:
    return torch.utils.flop_counter._FlopCounterMode


def has_hooks(layer: torch.nn.Module) -> bool:
    forward = layer._forward_hooks or layer._forward_pre_hooks
    return bool(forward or layer._backward_hooks or layer._backward_pre_hooks)
