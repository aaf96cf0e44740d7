"""A parameter's packed form, kept for as long as the parameter is known not to have changed.

Whatever asks for a copy-on-write storage's memory in order to write it, or to share it with another
library, makes it an ordinary storage again. So the weight is marked copy-on-write when it is
packed, and the packed form holds good while the mark does. No twin exists, so nothing is copied.
"""

import os
import threading
import weakref
from typing import Any, NamedTuple

import torch

from oarlock._frameworks.torch_schema import LIBRARY, define
from oarlock._libraries import torch_private as private
from oarlock._prepared.packed_weight import Compute, PackedWeight, pack_weight


class _Mode(NamedTuple):
    compute: Compute
    # Whether the weight is [N, K].
    is_transposed: bool

    def matrix(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.T if self.is_transposed else weight

    def pack(self, weight: torch.Tensor) -> PackedWeight:
        return pack_weight(self.matrix(weight.detach()), self.compute)


class _Packings(NamedTuple):
    form: tuple[Any, ...]
    # Tied layers may differ in their modes.
    by_mode: dict[_Mode, PackedWeight]


_PACKINGS: weakref.WeakKeyDictionary[Any, _Packings] = weakref.WeakKeyDictionary()
# If one thread took a weight's address while another marked it, PyTorch would move the memory.
_marking = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_marking.acquire, after_in_parent=_marking.release, after_in_child=_marking.release
    )


def packed(
    weight: torch.Tensor, compute: Compute, is_transposed: bool = True, holders: int = 1
) -> Any:
    """What `linear` takes as w. The `holders` are its layer, and maybe the dispatcher."""
    if torch.compiler.is_dynamo_compiling():
        token = torch.ops.oarlock.pack_parameter(weight, compute, is_transposed)
        shape = (weight.shape[1], weight.shape[0]) if is_transposed else weight.shape
        return {"claim": [token, weight.detach().new_empty((0, *shape))]}
    mode = _Mode(compute, is_transposed)
    # Under a transform or a mode, a view of the weight may have no values to pack.
    if private.is_transformed() or private.count_dispatch_modes() or private.is_tracing():
        return mode.matrix(weight)
    with _marking:
        packing = _current(weight).get(mode) or _keep_eagerly(weight, mode, holders)
    return packing or mode.matrix(weight)


def forget(weight: torch.Tensor) -> None:
    if not torch.compiler.is_dynamo_compiling() and type(weight) is torch.nn.Parameter:
        _PACKINGS.pop(weight.untyped_storage(), None)


def leave_checkpoint_file(weight: torch.Tensor) -> None:
    """transformers leaves weights in a private mapping of their file, which takes no mark."""
    is_loaded = type(weight) is torch.nn.Parameter and hasattr(weight, "_is_hf_initialized")
    if is_loaded and weight.is_cpu and _is_alone(weight, 1) and not weight.is_shared():
        forget(weight)  # A new mark would hide an earlier write.
        if not _mark(weight):
            weight.data = weight.data.clone()


def _form(weight: torch.Tensor) -> tuple[Any, ...]:
    version = None if weight.is_inference() else private.count_writes(weight)
    return weight.storage_offset(), weight.shape, weight.stride(), weight.dtype, version


def _current(weight: torch.Tensor) -> dict[_Mode, PackedWeight]:
    known = _PACKINGS.get(weight.untyped_storage())
    if known is not None and private.is_copy_on_write(weight) and known.form == _form(weight):
        return known.by_mode
    forget(weight)
    return {}


def _keep_eagerly(weight: torch.Tensor, mode: _Mode, holders: int) -> PackedWeight | None:
    if not weight.requires_grad or weight.is_inference():
        return _keep(weight, mode, holders)
    # An old loss may still hold the weight through this node. Holding that too settles the count.
    with torch.inference_mode(False):
        _accumulator = torch.autograd.graph.get_gradient_edge(weight)
    return _keep(weight, mode, holders + 1)


def _keep(weight: torch.Tensor, mode: _Mode, holders: int) -> PackedWeight | None:
    """None if a later write might go unnoticed."""
    others = _current(weight)
    if not _is_alone(weight, holders) or not _mark(weight):
        return None
    forget(weight)
    packing = mode.pack(weight)
    if _is_alone(weight, holders) and _mark(weight):
        _PACKINGS[weight.untyped_storage()] = _Packings(_form(weight), {**others, mode: packing})
    return packing


def _is_alone(weight: torch.Tensor, holders: int) -> bool:
    """Any other holder may be NumPy, say, which has the memory's address and need not ask again."""
    of_tensor, of_storage = private.count_holders(weight)
    return of_tensor <= holders and of_storage <= 2


def _mark(weight: torch.Tensor) -> bool:
    """It fails for memory that is not PyTorch's alone: NumPy's, a file's, or another process's."""
    try:
        private.clone_lazily(weight.detach())
    except RuntimeError:
        return False
    return True


def _token(weight: torch.Tensor, compute: Compute, is_transposed: bool) -> torch.Tensor:
    mode = _Mode(compute, is_transposed)
    # The dispatcher holds the weight too.
    with _marking:
        packing = _current(weight).get(mode) or _keep(weight, mode, holders=2)
    token = (packing or mode.pack(weight))._ticket.token
    # A program may write over what an operator returns. The copy holds the token, so that this
    # packing lasts until the backward pass.
    copy = token.copy()
    weakref.finalize(copy, id, token)
    return torch.from_numpy(copy)


def _fake_token(weight: torch.Tensor, compute: Compute, is_transposed: bool) -> torch.Tensor:
    return weight.new_empty([1] * weight.ndim, dtype=torch.int64)


define(
    "pack_parameter(Tensor weight, str compute, bool is_transposed) -> Tensor", _token, _fake_token
)
LIBRARY.impl("pack_parameter", torch.library.fallthrough_kernel, "Autograd")
