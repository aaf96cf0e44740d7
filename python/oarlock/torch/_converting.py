"""Switching all the linear layers of a model, in place."""

import contextlib
import ctypes
import importlib
import itertools
import logging
import platform
import sys
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar, get_args

import torch

from oarlock._frameworks import torch_packing
from oarlock._libraries.torch_modules import require_module
from oarlock._prepared.packed_weight import Compute, PackedWeight, pack_weight
from oarlock.torch import _stored
from oarlock.torch._linear import ActivatedLinear, Linear, TrainableLayer, require_choice
from oarlock.torch._packed import PackedLinear, for_inputs_of, require_shape

Model = TypeVar("Model", bound=torch.nn.Module)

_LOG = logging.getLogger("oarlock")
_SKIPPED, _ADAPTER, _PACKED = "in skip", "an adapter's", "packed already"
_SAVED_APART = "saved by sentence-transformers itself"
_UNKNOWN = "with code of its own, or read by its parent"
# Their large parameters are no matrices of a product.
_NOT_PRODUCTS = torch.nn.Embedding, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d
_FLOATS = torch.float32, torch.float64, torch.float16, torch.bfloat16


def convert_linear(model: Model, compute: Compute = "float") -> Model:
    """Make each `torch.nn.Linear` in `model` a `Linear`, in place, and return `model`.

    It converts transformers' `Conv1D` too. Parameters, ties between them, hooks and optimisers stay
    as they are. Other subclasses of those two are left alone, and the logger "oarlock" names them.

    >>> oarlock.torch.convert_linear(torch.nn.Sequential(torch.nn.Linear(8, 2)), compute="int8")[0]
    Linear(in_features=8, out_features=2, bias=True, compute=int8)
    """
    require_module("convert_linear", model)
    require_choice("convert_linear", "compute", compute, get_args(Compute))
    counterparts, left = _counterparts(), {}
    for name, module in model.named_modules():
        if type(module) in counterparts:
            module.__class__ = counterparts[type(module)]
            module.compute = compute
            torch_packing.leave_checkpoint_file(module.weight)
        elif isinstance(module, (*counterparts, PackedLinear)):
            left[name] = _PACKED if isinstance(module, PackedLinear) else _UNKNOWN
    _log_left("convert_linear", left)
    _let_transformers_save(model)
    return model


def pack_linear(
    model: Model, compute: Compute | None = None, skip: str | Iterable[str] = ()
) -> Model:
    """Make each linear layer of `model` a frozen `PackedLinear`, in place, and return `model`.

    The float weights are freed, unless another module shares them, as a tied embedding does. The
    logger "oarlock" tells what was packed and what was left: at level INFO, or as a warning for
    weights that it could not pack. It leaves PEFT's adapters, so that they can be trained.

    Args:
        model: a module, with `torch.nn.Linear` or transformers' `Conv1D` layers.
        compute: a mode of `linear`. None is "bfloat16" for a bfloat16 layer, and else "float".
        skip: names or glob patterns of modules to leave, with all that is inside them.

    >>> oarlock.torch.pack_linear(torch.nn.Sequential(torch.nn.Linear(8, 2)), "int8_blocks")[0]
    PackedLinear(in_features=8, out_features=2, bias=True, compute=int8_blocks)
    """
    who = "pack_linear"
    require_module(who, model)
    require_choice(who, "compute", compute, (None, *get_args(Compute)))
    chosen, left = _choose(model, _patterns(skip))
    if not chosen:
        found = f"It left {_with_reasons(left)}" if left else "It has no Linear or Conv1D layer"
        raise ValueError(f"{who}: there is nothing to pack in the {type(model).__name__}. {found}")
    for name, layer in chosen.items():
        _check(name, layer.weight, compute)

    before, after = _pack(model, chosen, compute)
    _free_memory(model)
    _let_transformers_save(model)
    sizes = f"from {before / 2**20:.1f} MiB to {after / 2**20:.1f} MiB"
    _LOG.info(
        "%s: packed %d layers, %s: %s", who, len(chosen), sizes, ", ".join(map(_shown, chosen))
    )
    _log_left(who, left)
    return model


def restore_packed(model: Any, shapes: dict[str, torch.Size], dtype: torch.dtype) -> None:
    """These layers' weights are the stored bytes of packed ones, which had those shapes."""
    for name, shape in shapes.items():
        layer = model.get_submodule(name)
        sizes = tuple(shape[::-1] if _is_transposed(layer) else shape)
        key = f"{name}.weight"
        packed = require_shape(key, _stored.from_tensor(key, layer.weight), sizes)
        _make_packed(model, name, for_inputs_of(dtype, packed))
    _free_memory(model)


def _free_memory(model: Any) -> None:
    # The mapping of a checkpoint's file stays in memory while any tensor is in it.
    for parameter in model.parameters():
        torch_packing.leave_checkpoint_file(parameter)
    if platform.libc_ver()[0] == "glibc":
        # It would keep the freed weights' memory, and the process would seem to have grown.
        ctypes.CDLL(None).malloc_trim(0)


def _let_transformers_save(model: Any) -> None:
    """After that import, `save_pretrained` records the layers. It fails on an old transformers."""
    theirs = sys.modules.get("transformers.modeling_utils")
    if theirs and any(isinstance(own, theirs.PreTrainedModel) for own in model.modules()):
        with contextlib.suppress(ImportError):
            importlib.import_module("oarlock.transformers")


def _counterparts() -> dict[type, type]:
    """Each class whose arithmetic is known, and ours for it."""
    classes: dict[type, type] = {
        torch.nn.Linear: Linear,
        Linear: Linear,
        ActivatedLinear: ActivatedLinear,
    }
    if theirs := sys.modules.get("transformers.pytorch_utils"):
        from oarlock.torch._conv1d import Conv1D

        classes |= {theirs.Conv1D: Conv1D, Conv1D: Conv1D}
    return classes


def _patterns(skip: Any) -> list[str]:
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(
                f"pack_linear: skip has a {type(pattern).__name__}, but must have names of modules"
            )
    return patterns


def _choose(model: Any, patterns: list[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """By name, the layers to pack, and why each other one is left."""
    named = dict(model.named_modules(remove_duplicate=False))
    skipped = set()
    for pattern in patterns:
        found = [x for name, x in named.items() if name == pattern or fnmatchcase(name, pattern)]
        if not found:
            raise ValueError(
                f"pack_linear: skip has {pattern!r}, but no module has such a name. A pattern "
                f"must match a whole name of named_modules(), as '*.{pattern}' may"
            )
        skipped |= {id(inner) for module in found for inner in module.modules()}

    # PEFT's wrappers list the children that they train.
    adapters = {
        id(inner)
        for module in named.values()
        for name, child in module.named_children()
        if name in getattr(type(module), "adapter_layer_names", ())
        for inner in child.modules()
    }
    # sentence-transformers loads these into float layers of its own making.
    saved_apart = {
        id(child)
        for module in named.values()
        if type(module).__module__.startswith("sentence_transformers.")
        for child in module.children()
    }
    known: Any = tuple(_counterparts())
    chosen, left = {}, {}
    for name, module in model.named_modules():
        if isinstance(module, PackedLinear):
            left[name] = _PACKED
        elif not isinstance(module, known):
            continue
        elif id(module) in skipped:
            left[name] = _SKIPPED
        elif id(module) in adapters:
            left[name] = _ADAPTER
        elif id(module) in saved_apart:
            left[name] = _SAVED_APART
        elif type(module) not in known or "forward" in vars(module):
            left[name] = _UNKNOWN
        elif "bias" in vars(module) or type(module.weight) is not torch.nn.Parameter:
            left[name] = "with a weight or bias that is no plain parameter"
        else:
            chosen[name] = module

    # Such as the stacked experts of a mixture.
    least = min((layer.weight.numel() for layer in chosen.values()), default=0)
    for name, module in model.named_modules():
        if id(module) not in skipped and not isinstance(module, known + _NOT_PRODUCTS):
            for own, parameter in module.named_parameters(name, recurse=False):
                if parameter.ndim >= 2 and parameter.shape[0] > 1 and parameter.numel() >= least:
                    left[own] = "a parameter of no linear layer"
    return chosen, left


def _check(name: str, weight: torch.Tensor, compute: Compute | None) -> None:
    """Before any layer changes, so that a refusal leaves the model as it was."""
    subject = f"pack_linear: the weight of {_shown(name)}"
    if weight.is_meta:
        raise ValueError(f"{subject} is on the meta device, but must have values")
    if weight.dtype not in _FLOATS:
        raise TypeError(
            f"{subject} is {weight.dtype}, but must be float32, float64, float16 or bfloat16"
        )
    if compute == "bfloat16" and weight.dtype is torch.float64:
        raise ValueError(f"{subject} is float64, which could overflow the mode 'bfloat16'")


def _pack(model: Any, chosen: dict[str, Any], compute: Compute | None) -> tuple[int, int]:
    """Returns the bytes before and after. Each float weight goes before the next is packed."""
    # Layers that shared a weight share its packed form. No weight is held, so ids come first.
    keys = {name: (id(x.weight), _is_transposed(x)) for name, x in chosen.items()}
    packings: dict[tuple[int, bool], PackedWeight] = {}
    before = 0
    for name, layer in chosen.items():
        weight, is_transposed = layer.weight.detach(), _is_transposed(layer)
        if keys[name] not in packings:
            mode = compute or ("bfloat16" if weight.dtype is torch.bfloat16 else "float")
            packings[keys[name]] = pack_weight((weight.T if is_transposed else weight).cpu(), mode)
            before += weight.nbytes
        torch_packing.forget(layer.weight)
        if isinstance(layer, TrainableLayer):
            layer.forget_mode()
        _make_packed(model, name, packings[keys[name]])
    return before, sum(packed.nbytes for packed in packings.values())


def _make_packed(model: Any, name: str, packed: PackedWeight) -> None:
    """The object stays the same, so its hooks stay, and so does each parent that holds it."""
    layer = model.get_submodule(name)
    device, is_transposed = layer.weight.device, _is_transposed(layer)
    del layer.weight
    layer.__class__ = PackedLinear
    layer.adopt(packed, device)
    layer.requires_grad_(False)
    layer.was_transposed = is_transposed
    if name:
        layer.origin = name, type(model.get_submodule(name.rpartition(".")[0])).__name__


def _is_transposed(layer: Any) -> bool:
    return isinstance(layer, torch.nn.Linear | ActivatedLinear)


def _log_left(who: str, left: dict[str, str]) -> None:
    if left:
        is_expected = set(left.values()) <= {_SKIPPED, _ADAPTER, _PACKED, _SAVED_APART}
        level = logging.INFO if is_expected else logging.WARNING
        _LOG.log(level, "%s: left %s", who, _with_reasons(left))


def _shown(name: str) -> str:
    return name or "the model itself"


def _with_reasons(left: dict[str, str]) -> str:
    groups = itertools.groupby(sorted(left, key=left.__getitem__), left.__getitem__)
    return "; ".join(f"{', '.join(map(_shown, names))} ({reason})" for reason, names in groups)
