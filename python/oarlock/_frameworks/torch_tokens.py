"""The tensors that stand for patterns and packed weights in PyTorch's programs.

A compiled program has a ticket's number. An exported one has the whole object as a constant, which
is read when it is first used, and kept for as long as that constant is.
"""

import weakref
from typing import Any

import numpy as np
import torch

from oarlock._prepared.exported import DIGEST_BYTES, from_bytes, to_bytes
from oarlock._prepared.tickets import Ticket, redeem

# So that layers which share an object share its constant.
_CONSTANTS: weakref.WeakKeyDictionary[Ticket, Any] = weakref.WeakKeyDictionary()
_BY_DIGEST: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()
_BY_STORAGE: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()


def as_constant(array: Any) -> torch.Tensor:
    """A tracer would have its program copy what `from_numpy` makes, in every call."""
    with torch.inference_mode(False):
        return torch.from_dlpack(array)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def exported_token(held: Any) -> torch.Tensor:
    """As any token, it has the rank of the object."""
    known = _CONSTANTS.get(held._ticket)
    if known is None or (token := known()) is None:
        data = np.frombuffer(to_bytes(held), np.uint8)
        token = as_constant(data.reshape(*held._ticket.token.shape[1:], -1))
        _CONSTANTS[held._ticket] = weakref.ref(token)
    return token


def held_by(who: str, name: str, token: torch.Tensor) -> Any:
    if token.dtype is not torch.uint8:
        return redeem(who, name, token.item())
    start = token if token.is_cpu else token[..., :DIGEST_BYTES].cpu()
    digest = start.numpy().reshape(-1)[:DIGEST_BYTES].tobytes()
    if (held := _BY_DIGEST.get(digest)) is None:
        data = token.cpu().contiguous().numpy().reshape(-1).data
        held = _BY_DIGEST[digest] = from_bytes(f"{who}: {name}", data)
        _BY_STORAGE.setdefault(token.untyped_storage(), {})[token.storage_offset()] = held
    return held
