"""A parameter's packed form, kept for as long as the parameter lives and stays the same."""

import weakref
from typing import Any, NamedTuple

import torch

from oarlock._frameworks.torch_kernels import is_transformed
from oarlock._frameworks.torch_library import LIBRARY
from oarlock._packed_weight import Compute, PackedWeight, pack_weight

# A write through `.data` leaves the version as it was, so some of the values are compared too.
_SAMPLES_PER_SIDE = 4


class _Packing(NamedTuple):
    version: int | None
    samples: torch.Tensor
    weight: PackedWeight


# By storage, which unlike the tensor is the same object inside a compiled program.
_PACKINGS: weakref.WeakKeyDictionary[Any, dict[Any, _Packing]] = weakref.WeakKeyDictionary()


def packed(weight: torch.Tensor, compute: Compute) -> Any:
    """From [N, K], what `linear` takes as w."""
    if not torch.compiler.is_dynamo_compiling():
        # Under a transform or a mode, a view of the weight may have no values to pack.
        is_traced = is_transformed() or torch._C._len_torch_dispatch_stack()
        return weight.T if is_traced else _current(weight, compute)
    plain = weight.detach()
    token = torch.ops.oarlock.pack_parameter(plain, compute)
    return {"claim": [token, plain.new_empty((0, plain.shape[1], plain.shape[0]))]}


def forget(weight: torch.Tensor) -> None:
    if not torch.compiler.is_dynamo_compiling() and type(weight) is torch.nn.Parameter:
        _PACKINGS.pop(weight.untyped_storage(), None)


def _current(weight: torch.Tensor, compute: Compute) -> PackedWeight:
    packings = _PACKINGS.setdefault(weight.untyped_storage(), {})
    key = weight.data_ptr(), weight.shape, weight.stride(), weight.dtype, compute
    version = None if weight.is_inference() else weight._version
    steps = [size // _SAMPLES_PER_SIDE + 1 for size in weight.shape]
    samples = weight.detach()[:: steps[0], :: steps[1]]
    known = packings.get(key)
    if known is None or known.version != version or not torch.equal(known.samples, samples):
        known = _Packing(version, samples.clone(), pack_weight(weight.detach().T, compute))
        packings[key] = known
    return known.weight


def _token(weight: torch.Tensor, compute: Compute) -> torch.Tensor:
    token = _current(weight, compute)._ticket.token
    # A program may write over what an operator returns. The copy holds the token, so that this
    # packing lasts until the backward pass.
    copy = token.copy()
    weakref.finalize(copy, id, token)
    return torch.from_numpy(copy)


def _fake_token(weight: torch.Tensor, compute: Compute) -> torch.Tensor:
    return weight.new_empty([1] * weight.ndim, dtype=torch.int64)


LIBRARY.define(
    "pack_parameter(Tensor weight, str compute) -> Tensor", tags=torch.Tag.pt2_compliant_tag
)
LIBRARY.impl("pack_parameter", _token, "CPU")
torch.library.register_fake("oarlock::pack_parameter", _fake_token, lib=LIBRARY)
