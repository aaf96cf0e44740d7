"""Modules for PyTorch. Importing this also registers the built-in operators in torch.ops.oarlock.

Oarlock's functions need no import to take PyTorch's tensors.
"""

from oarlock._libraries.versions import require_version

require_version("torch")

import abc
from collections.abc import Callable
from typing import Any, TypeVar, get_args

import numpy as np
import torch

import oarlock as ol
from oarlock._calls.definitions import BUILTINS
from oarlock._frameworks import torch_packing
from oarlock._frameworks.torch_library import operator_for
from oarlock._libraries.torch_private import NAME_METHOD, PRE_HOOKS
from oarlock._ops.linear import Activation
from oarlock._prepared.packed_weight import Compute
from oarlock._prepared.pattern import Pattern, require_pattern

__all__ = ["ActivatedLinear", "Linear", "SparseAttention", "convert_linear"]

Model = TypeVar("Model", bound=torch.nn.Module)

# PyTorch numbers its own from 0.
_HOOK_KEY = -1
_MOST_STORED_RUNS = 2**25

for _definition in BUILTINS:
    operator_for(_definition)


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
        A pattern with a great many runs has no offsets, and its formulas in place of the runs.
        """
        # Runs depend only on the pairs, and a distributed checkpoint needs sizes that match.
        has_few = self.pattern._core.estimate_runs() <= _MOST_STORED_RUNS
        state = self.pattern._state_as_runs() if has_few else self.pattern.__getstate__()
        shape, offsets = state["shape"], state.get("run_offsets", np.zeros(0, np.int64))
        head = [state["version"], len(shape), offsets.size, *shape]
        rest = state["runs"].reshape(-1) if "runs" in state else state["formulas"]
        return torch.from_numpy(np.concatenate([head, offsets, rest]))

    def set_extra_state(self, state: Any) -> None:
        is_flat = isinstance(state, torch.Tensor) and state.dtype is torch.int64 and state.ndim == 1
        numbers = state.cpu().numpy() if is_flat else np.zeros(0, np.int64)
        if len(numbers) < 3 or numbers[1:3].min() < 0:
            raise ValueError("SparseAttention: the stored pattern is damaged: it has no header")
        version, rank, count = numbers[:3].tolist()
        shape, offsets, rest = np.split(numbers[3:], [rank, rank + count])
        if count == 0:
            fields = {"formulas": rest}
        elif len(rest) % 3 == 0:
            fields = {"run_offsets": offsets, "runs": rest.reshape(-1, 3)}
        else:
            raise ValueError("SparseAttention: the stored pattern is damaged: it is cut short")
        pattern = object.__new__(Pattern)
        pattern.__setstate__({"version": version, "shape": shape.tolist(), **fields})
        self.pattern = pattern


class _Layer(torch.nn.Module):  # type: ignore[misc]
    """What a `Linear` does, with or without an activation."""

    compute: Compute
    activation: Activation | None = None

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if getattr(input, "is_nested", False):
            return _on_nested(self.forward, input)
        weight = self.weight
        learns = self.training or (weight.requires_grad and torch.is_grad_enabled())
        # Any other type is a stand-in, or is made afresh for each call.
        packs = not learns and type(weight) is torch.nn.Parameter and weight.is_cpu
        w = torch_packing.packed(weight, self.compute) if packs else weight.T
        return ol.linear(input, w, self.bias, activation=self.activation, compute=self.compute)

    def train(self, mode: bool = True) -> Any:
        if mode:
            torch_packing.forget(self.weight)
        return super().train(mode)

    def extra_repr(self) -> str:
        activation = f", activation={self.activation}" if self.activation else ""
        return f"{torch.nn.Linear.extra_repr(self)}, compute={self.compute}{activation}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "compute":
            _require_choice("Linear", name, value, get_args(Compute))
            # TransformerEncoderLayer reads its children's weights itself, unless one has a hook.
            getattr(self, PRE_HOOKS)[_HOOK_KEY] = _do_nothing
        elif name == "activation":
            _require_choice("Linear", name, value, (None, *get_args(Activation)))
            self._choose_class(value)
        super().__setattr__(name, value)

    def _choose_class(self, activation: Activation | None) -> None:
        if type(self) in (Linear, ActivatedLinear):
            self.__class__ = Linear if activation is None else ActivatedLinear
        elif activation is not None and isinstance(self, torch.nn.Linear):
            raise TypeError(
                f"{type(self).__name__}: activation is {activation!r}, but must be None in a "
                "subclass of torch.nn.Linear, which other code takes for a linear map"
            )

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        hooks = state[PRE_HOOKS] = getattr(self, PRE_HOOKS).copy()
        hooks.pop(_HOOK_KEY, None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.compute = self.compute
        if type(self) is Linear:
            self._choose_class(self.activation)


class Linear(_Layer, torch.nn.Linear, metaclass=abc.ABCMeta):  # type: ignore[misc]
    """`torch.nn.Linear`, with its parameters and `state_dict`, in one of `linear`'s modes.

    In `eval()` mode, where the weight needs no gradient, it is packed once and then reused. With an
    activation, the layer is an `ActivatedLinear`.

    >>> oarlock.torch.Linear(768, 3072, compute="int8", activation="gelu")
    Linear(in_features=768, out_features=3072, bias=True, compute=int8, activation=gelu)
    """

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
        super().__init__(in_features, out_features, bias, device, dtype)
        self.compute = compute
        self.activation = activation


@Linear.register
class ActivatedLinear(_Layer):
    """What `Linear` makes when it is given an activation.

    It is no `torch.nn.Linear`, since code that merges or rewrites those would lose the activation.
    """

    reset_parameters = torch.nn.Linear.reset_parameters

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.__class__ = Linear
        Linear.__init__(self, *args, **kwargs)


setattr(ActivatedLinear, NAME_METHOD, lambda _: "Linear")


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
        if type(module) is torch.nn.Linear:
            module.__class__ = Linear
        if type(module) in (Linear, ActivatedLinear):
            module.compute = compute
            torch_packing.leave_checkpoint_file(module.weight)
    return model


def _do_nothing(module: torch.nn.Module, inputs: Any) -> None:
    pass


def _on_nested(layer: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    """TransformerEncoder passes a padded batch on as a nested tensor."""
    if x.layout is torch.jagged:
        ragged = next(at for at, size in enumerate(x.shape) if at and not isinstance(size, int))
        return torch.nested.nested_tensor_from_jagged(
            layer(x.values()), x.offsets(), x.lengths(), ragged
        )
    items = x.unbind()
    rows = layer(torch.cat([item.reshape(-1, item.shape[-1]) for item in items]))
    pieces = rows.split([item.shape[:-1].numel() for item in items])
    return torch.nested.as_nested_tensor(
        [y.view(*item.shape[:-1], y.shape[-1]) for y, item in zip(pieces, items, strict=True)]
    )


def _require_choice(who: str, name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{who}: {name} is {value!r}, but must be one of {listed}")
