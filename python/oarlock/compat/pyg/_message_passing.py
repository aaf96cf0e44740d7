"""What PyG's tools, such as `to_hetero` and its explainers, expect of a layer."""

import sys
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

# The settings of PyG's base class, with the values that are supported.
SETTINGS: dict[str, tuple[Any, ...]] = {
    "aggr": ("add", "sum"),
    "aggr_kwargs": (None, {}),
    "flow": ("source_to_target",),
    "decomposed_layers": (1,),
}
_STEPS = ("propagate", "message", "edge_update", "aggregate", "update", "explain_message")


def _refuse(who: str, what: str) -> NoReturn:
    raise TypeError(f"{who}: {what} is not supported, as the layer's steps are fused into one")


class FusedLayer(nn.Module):  # type: ignore[misc]
    aggr = "add"
    flow = "source_to_target"
    decomposed_layers = 1
    node_dim = 0
    explain: bool | None = None
    __setstate__ = nn.Module.__setstate__

    def __init__(self) -> None:
        # PyG's class may have become the base, and would add modules of its own.
        nn.Module.__init__(self)

    def __init_subclass__(cls) -> None:
        for step in _STEPS:
            if step in vars(cls):
                _refuse(cls.__name__, f"overriding {step}")

    def __setattr__(self, name: str, value: Any) -> None:
        who = type(self).__name__
        if name in _STEPS:
            _refuse(who, f"replacing {name}")
        if name in SETTINGS and value not in SETTINGS[name]:
            allowed = " or ".join(map(repr, SETTINGS[name]))
            raise ValueError(f"{who}: {name} is {value!r}, but only {allowed} is supported")
        super().__setattr__(name, value)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        # PyG's tools walk a model's modules, and silently pass over all but its own subclasses.
        # PyG is not imported here, so the layers become such once the program has imported it.
        base = getattr(sys.modules.get("torch_geometric.nn"), "MessagePassing", None)
        if base is not None and not isinstance(self, base):
            FusedLayer.__bases__ = (base,)
        return super().named_modules(*args, **kwargs)

    def propagate(self, *_: Any, **__: Any) -> NoReturn:
        _refuse(type(self).__name__, "calling propagate")

    def _refuse_hook(self, hook: Any) -> NoReturn:
        _refuse(type(self).__name__, "a hook on a step of message passing")

    register_propagate_forward_hook = register_propagate_forward_pre_hook = _refuse_hook
    register_message_forward_hook = register_message_forward_pre_hook = _refuse_hook
    register_aggregate_forward_hook = register_aggregate_forward_pre_hook = _refuse_hook
    register_edge_update_forward_hook = register_edge_update_forward_pre_hook = _refuse_hook

    def _explainers_gains(self, edges: int) -> Tensor:
        """[E, 1], from the mask that an explainer has set. An added self-loop has 1."""
        mask = self._edge_mask.sigmoid() if self._apply_sigmoid else self._edge_mask
        if mask.shape[0] != edges:
            mask = mask[self._loop_mask]
            mask = torch.cat([mask, mask.new_ones(edges - mask.shape[0])])
        return mask[:, None]
