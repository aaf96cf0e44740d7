"""A frozen linear layer, which holds its weight only in packed form."""

import re
from typing import Any, get_args

import torch

import oarlock as ol
from oarlock._calls.definitions import find
from oarlock._frameworks.torch_kernels import try_on_one_tensor
from oarlock._libraries import torch_private as private
from oarlock._ops.linear import Activation
from oarlock._prepared.packed_weight import Compute, PackedWeight, pack_weight
from oarlock.torch import _stored
from oarlock.torch._absent_weight import AbsentWeight, AbsentWeightError
from oarlock.torch._linear import on_nested, require_choice

_LINEAR = find("linear")


class PackedLinear(torch.nn.Module):  # type: ignore[misc]
    """`linear` with a packed weight and no float one. Gradients flow to its input.

    `pack_linear` makes these from a model's layers. Its `state_dict` holds the packed weight.

    >>> oarlock.torch.PackedLinear(ol.pack_weight(torch.ones(64, 8), "int8_blocks"))
    PackedLinear(in_features=64, out_features=8, bias=False, compute=int8_blocks)
    """

    # The layer's name in its model, and the class of its parent.
    origin = "", "the caller"
    # Whether the float weight was [N, K].
    was_transposed = True
    activation: Activation | None = None

    def __init__(
        self,
        packed: PackedWeight,
        bias: torch.Tensor | None = None,
        *,
        activation: Activation | None = None,
    ) -> None:
        super().__init__()
        who = "PackedLinear"
        if not isinstance(packed, PackedWeight):
            raise TypeError(
                f"{who}: packed is a {type(packed).__name__}, but must be a PackedWeight"
            )
        if not isinstance(bias, torch.Tensor | None):
            raise TypeError(f"{who}: bias is a {type(bias).__name__}, but must be a tensor or None")
        require_choice(who, "activation", activation, (None, *get_args(Activation)))
        self.activation = activation
        own = None if bias is None else torch.nn.Parameter(bias.detach(), requires_grad=False)
        self.register_parameter("bias", own)
        self.adopt(packed, torch.device("cpu") if bias is None else bias.device)

    def adopt(self, packed: PackedWeight, device: torch.device) -> None:
        self.packed = packed
        self.in_features, self.out_features = packed.shape
        # It follows `to`, and so tells the layer's type and device.
        anchor = torch.empty(0, dtype=getattr(torch, str(packed.dtype)), device=device)
        self.register_buffer("anchor", anchor, persistent=False)

    @property
    def compute(self) -> Compute:
        return self.packed.compute

    @property
    def weight(self) -> AbsentWeight:
        return AbsentWeight(self)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        # A module's own look-up would cost a tenth of a small call.
        parameters = getattr(self, private.PARAMETERS)
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        if not torch.compiler.is_dynamo_compiling():
            y = try_on_one_tensor(_LINEAR, input, self.packed, bias, (self.activation, None, 1.0))
            if y is not None:
                return y
        if getattr(input, "is_nested", False):
            return on_nested(self.forward, input)
        return ol.linear(input, self.packed, bias, activation=self.activation)

    def error_for(self, action: str) -> AbsentWeightError:
        name, parent = self.origin
        weight = f"{name}.weight" if name else "the weight"
        alike = re.sub(r"\b\d+\.", "*.", name)
        advice = f"Pass skip=[{alike!r}] to pack_linear" if name else "Keep a float layer for that"
        return AbsentWeightError(
            f"PackedLinear: {parent}, or code that uses it, {action} {weight}, "
            f"which exists only in packed form. {advice}"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise self.error_for("replaces")
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        activation = f", activation={self.activation}" if self.activation else ""
        return f"{torch.nn.Linear.extra_repr(self)}, compute={self.compute}{activation}"

    def _save(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Under the float weight's name, so that a float layer refuses it and does not skip it."""
        state[f"{prefix}weight"] = _stored.to_tensor(self.packed)
        getattr(torch.nn.Module, private.SAVING_METHOD)(self, state, prefix, keep_vars)

    def _load(self, state: dict[str, Any], prefix: str, notes: Any, *others: Any) -> None:
        _, missing, unexpected, _ = others
        getattr(torch.nn.Module, private.LOADING_METHOD)(self, state, prefix, notes, *others)
        key = f"{prefix}weight"
        if key not in state:
            missing.append(key)
            return
        unexpected[:] = [other for other in unexpected if other != key]
        stored = state[key]
        if isinstance(stored, torch.Tensor) and stored.is_floating_point() and stored.ndim == 2:
            matrix = stored.detach().cpu()
            packed = pack_weight(matrix.T if self.was_transposed else matrix, self.compute)
        else:
            packed = _stored.from_tensor(key, stored)
        require_shape(key, packed, self.packed.shape)
        if not notes.get(private.IS_ASSIGNING):
            packed = for_inputs_of(self.anchor.dtype, packed)
        self.adopt(packed, self.anchor.device)

    def _convert(self, change: Any, *args: Any, **kwargs: Any) -> Any:
        """What `to`, `half` and the like do."""
        self.packed = for_inputs_of(change(self.anchor).dtype, self.packed)
        return getattr(torch.nn.Module, private.CONVERSION_METHOD)(self, change, *args, **kwargs)


setattr(PackedLinear, private.SAVING_METHOD, PackedLinear._save)
setattr(PackedLinear, private.LOADING_METHOD, PackedLinear._load)
setattr(PackedLinear, private.CONVERSION_METHOD, PackedLinear._convert)


def require_shape(key: str, packed: PackedWeight, shape: tuple[int, ...]) -> PackedWeight:
    if packed.shape != shape:
        raise ValueError(
            f"PackedLinear: the stored {key} has [inputs, outputs] of {list(packed.shape)}, "
            f"but the layer has {list(shape)}"
        )
    return packed


def for_inputs_of(dtype: torch.dtype, packed: PackedWeight) -> PackedWeight:
    name = str(dtype).removeprefix("torch.")
    if name == str(packed.dtype):
        return packed
    # The mode bfloat16 takes no float64, whose own arithmetic holds the same values.
    if packed.compute == "float" or (packed.compute, name) == ("bfloat16", "float64"):
        return pack_weight(torch.from_numpy(packed.unpack()).to(dtype))
    return packed._for_inputs_of(name)
