"""What our functions ask of the PyTorch modules that they are given."""

from typing import Any

import torch

from oarlock._libraries.torch_private import has_hooks


def require_module(who: str, model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{who}: model is a {type(model).__name__}, but must be a torch.nn.Module")


def is_just(kind: type, layer: torch.nn.Module) -> bool:
    """Whether a call does what that class does and no more, so that it can be left out."""
    return type(layer) is kind and "forward" not in vars(layer) and not has_hooks(layer)
