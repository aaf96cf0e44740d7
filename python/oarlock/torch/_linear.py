"""Linear layers that keep their float weights, and can be trained."""

import abc
import functools
from collections.abc import Callable
from typing import Any, get_args

import torch

import oarlock as ol
from oarlock._frameworks import torch_packing
from oarlock._frameworks.torch_schema import LIBRARY
from oarlock._libraries.torch_private import NAME_METHOD, PRE_HOOKS, is_exporting
from oarlock._ops.linear import Activation
from oarlock._prepared.packed_weight import Compute

# PyTorch numbers its own from 0.
_HOOK_KEY = -1


class TrainableLayer(torch.nn.Module):  # type: ignore[misc]
    """What a `Linear` does, with or without an activation."""

    compute: Compute
    activation: Activation | None = None
    # As a `torch.nn.Linear` holds it, the weight is [N, K].
    is_transposed = True

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if getattr(input, "is_nested", False):
            return on_nested(self.forward, input)
        arguments = input, self.weight, self.bias, self.compute, self.activation, self.is_transposed
        if not self.training and is_exporting():
            return torch.ops.oarlock.evaluated_layer(*arguments)
        return _layer(*arguments, is_training=self.training)

    def train(self, mode: bool = True) -> Any:
        if mode:
            torch_packing.forget(self.weight)
        return super().train(mode)

    def extra_repr(self) -> str:
        activation = f", activation={self.activation}" if self.activation else ""
        return f"{torch.nn.Linear.extra_repr(self)}, compute={self.compute}{activation}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "compute":
            require_choice("Linear", name, value, get_args(Compute))
            # TransformerEncoderLayer reads its children's weights itself, unless one has a hook.
            getattr(self, PRE_HOOKS)[_HOOK_KEY] = _do_nothing
        elif name == "activation":
            require_choice("Linear", name, value, (None, *get_args(Activation)))
            self._choose_class(value)
        super().__setattr__(name, value)

    def forget_mode(self) -> None:
        """Before it becomes another kind of layer."""
        getattr(self, PRE_HOOKS).pop(_HOOK_KEY, None)
        self.__dict__.pop("compute", None)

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


class Linear(TrainableLayer, torch.nn.Linear, metaclass=abc.ABCMeta):  # type: ignore[misc]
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
class ActivatedLinear(TrainableLayer):
    """What `Linear` makes when it is given an activation.

    It is no `torch.nn.Linear`, since code that merges or rewrites those would lose the activation.
    """

    reset_parameters = torch.nn.Linear.reset_parameters

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.__class__ = Linear
        Linear.__init__(self, *args, **kwargs)


setattr(ActivatedLinear, NAME_METHOD, lambda _: "Linear")


def _layer(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    compute: Compute,
    activation: Activation | None,
    is_transposed: bool,
    is_training: bool = False,
    holders: int = 1,
) -> torch.Tensor:
    learns = is_training or (weight.requires_grad and torch.is_grad_enabled())
    # Any other type is a stand-in, or is made afresh for each call.
    if not learns and type(weight) is torch.nn.Parameter and weight.is_cpu:
        w = torch_packing.packed(weight, compute, is_transposed, holders)
    else:
        w = weight.T if is_transposed else weight
    return ol.linear(input, w, bias, activation=activation, compute=compute)


# An exported program keeps this whole, and finds out as it runs whether the weight can be packed.
LIBRARY.define(
    "evaluated_layer(Tensor input, Tensor weight, Tensor? bias, str compute, str? activation, "
    "bool is_transposed) -> Tensor"
)
LIBRARY.impl("evaluated_layer", functools.partial(_layer, holders=2), "CompositeImplicitAutograd")


def _do_nothing(module: torch.nn.Module, inputs: Any) -> None:
    pass


def on_nested(layer: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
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


def require_choice(who: str, name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{who}: {name} is {value!r}, but must be one of {listed}")
