"""Modules for PyTorch. Importing this also registers the built-in operators in torch.ops.oarlock.

Oarlock's functions need no import to take PyTorch's tensors.
"""

from typing import Any, TypeVar, get_args

import numpy as np
import torch

import oarlock as ol
from oarlock import _core
from oarlock._definitions import find
from oarlock._frameworks import torch_packing
from oarlock._frameworks.torch_library import operator_for
from oarlock._linear import Activation
from oarlock._packed_weight import Compute
from oarlock._pattern import Pattern, require_pattern

__all__ = ["Linear", "SparseAttention", "convert_linear"]

Model = TypeVar("Model", bound=torch.nn.Module)

for _operator in _core.builtins():
    operator_for(find(_operator.name()))


class SparseAttention(torch.nn.Module):  # type: ignore[misc]
    """`sparse_attention` over one pattern, which its `state_dict` holds.

    >>> attend = oarlock.torch.SparseAttention(ol.Pattern.window(128, left=16))
    >>> q = k = v = torch.ones(2, 4, 128, 32)
    >>> attend(q, k, v).shape
    torch.Size([2, 4, 128, 32])
    """

    def __init__(self, pattern: Pattern, scale: float | None = None) -> None:
        super().__init__()
        self.pattern = require_pattern("SparseAttention", "pattern", pattern)
        self.scale = scale

    def forward(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, key_mask: Any = None
    ) -> torch.Tensor:
        return ol.sparse_attention(q, k, v, self.pattern, scale=self.scale, key_mask=key_mask)

    def extra_repr(self) -> str:
        return repr(self.pattern) + ("" if self.scale is None else f", scale={self.scale}")

    def get_extra_state(self) -> torch.Tensor:
        """One tensor, so that `weights_only` and safetensors take it.

        It is the format's version, the rank, the number of offsets, the shape, offsets and runs.
        """
        state = self.pattern.__getstate__()
        shape, offsets = state["shape"], state["run_offsets"]
        head = [state["version"], len(shape), offsets.size, *shape]
        return torch.from_numpy(np.concatenate([head, offsets, state["runs"].reshape(-1)]))

    def set_extra_state(self, state: Any) -> None:
        is_flat = isinstance(state, torch.Tensor) and state.dtype is torch.int64 and state.ndim == 1
        numbers = state.cpu().numpy() if is_flat else np.zeros(0, np.int64)
        if len(numbers) < 3 or numbers[1:3].min() < 0:
            raise ValueError("SparseAttention: the stored pattern is damaged: it has no header")
        version, rank, count = numbers[:3].tolist()
        shape, offsets, runs = np.split(numbers[3:], [rank, rank + count])
        if len(runs) % 3:
            raise ValueError("SparseAttention: the stored pattern is damaged: it is cut short")
        pattern = object.__new__(Pattern)
        fields = {"shape": shape.tolist(), "run_offsets": offsets, "runs": runs.reshape(-1, 3)}
        pattern.__setstate__({"version": version, **fields})
        self.pattern = pattern


class Linear(torch.nn.Linear):  # type: ignore[misc]
    """`torch.nn.Linear`, with its parameters and `state_dict`, in one of `linear`'s modes.

    In `eval()` mode, where the weight needs no gradient, it is packed once and then reused.

    >>> oarlock.torch.Linear(768, 3072, compute="int8", activation="gelu")
    Linear(in_features=768, out_features=3072, bias=True, compute=int8, activation=gelu)
    """

    compute: Compute
    activation: Activation | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        compute: Compute = "float",
        activation: Activation | None = None,
    ) -> None:
        _require_choice("Linear", "compute", compute, get_args(Compute))
        _require_choice("Linear", "activation", activation, (None, *get_args(Activation)))
        super().__init__(in_features, out_features, bias, device, dtype)
        self.compute = compute
        self.activation = activation

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        learns = self.training or (weight.requires_grad and torch.is_grad_enabled())
        if learns and not self.training:
            # A fused optimiser's step leaves the weight's version as it was.
            torch_packing.forget(weight)
        # Any other type is a stand-in, or is made afresh for each call.
        packs = not learns and type(weight) is torch.nn.Parameter and weight.is_cpu
        w = torch_packing.packed(weight, self.compute) if packs else weight.T
        return ol.linear(input, w, self.bias, activation=self.activation, compute=self.compute)

    def train(self, mode: bool = True) -> Any:
        torch_packing.forget(self.weight)
        return super().train(mode)

    def extra_repr(self) -> str:
        activation = f", activation={self.activation}" if self.activation else ""
        return f"{super().extra_repr()}, compute={self.compute}{activation}"


def convert_linear(model: Model, compute: Compute = "float") -> Model:
    """Make each `torch.nn.Linear` in `model` a `Linear`, in place, and return `model`.

    Parameters, ties between them, hooks and optimisers stay as they are. Other subclasses of
    `torch.nn.Linear` are left alone.

    >>> oarlock.torch.convert_linear(torch.nn.Sequential(torch.nn.Linear(8, 2)), compute="int8")[0]
    Linear(in_features=8, out_features=2, bias=True, compute=int8)
    """
    who = "convert_linear"
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{who}: model is a {type(model).__name__}, but must be a torch.nn.Module")
    _require_choice(who, "compute", compute, get_args(Compute))
    for module in model.modules():
        if type(module) in (torch.nn.Linear, Linear):
            module.__class__ = Linear
            module.compute = compute
    return model


def _require_choice(who: str, name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{who}: {name} is {value!r}, but must be one of {listed}")
