"""The linear layers inside the graph layers, which start from the values that PyG's do."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from oarlock._libraries.torch_modules import is_just


def fill_glorot(tensor: Tensor) -> None:
    bound = math.sqrt(6 / (tensor.shape[-2] + tensor.shape[-1]))
    nn.init.uniform_(tensor, -bound, bound)


class Linear(nn.Linear):  # type: ignore[misc]
    def __init__(self, in_features: int, out_features: int, bias: bool, glorot: bool) -> None:
        self.glorot = glorot
        super().__init__(in_features, out_features, bias)

    def reset_parameters(self) -> None:
        if self.in_features == 0:
            return
        bound = 1 / math.sqrt(self.in_features)
        if self.glorot:
            fill_glorot(self.weight)
        else:
            nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)


class LazyLinear(nn.LazyLinear):  # type: ignore[misc]
    """It becomes a `Linear` at its first input, or once a `state_dict` has given it a weight."""

    cls_to_become = Linear

    def __init__(self, out_features: int, bias: bool, glorot: bool) -> None:
        self.glorot = glorot
        super().__init__(out_features, bias=False)
        # Its size is known, and a `state_dict` of PyG's has it.
        self.bias = nn.Parameter(torch.zeros(out_features)) if bias else None

    def reset_parameters(self) -> None:
        if not self.has_uninitialized_params() and self.weight.numel() > 0:
            self.in_features = self.weight.shape[-1]
            Linear.reset_parameters(self)

    def initialize_parameters(self, x: Tensor) -> None:
        if self.has_uninitialized_params():
            self.weight.materialize((self.out_features, x.shape[-1]))
            self.reset_parameters()
        self.in_features = self.weight.shape[-1]


def make_linear(inputs: int, outputs: int, *, bias: bool, glorot: bool) -> Any:
    """As in PyG, a number of inputs below 1 is found from the first input."""
    return (
        Linear(inputs, outputs, bias, glorot) if inputs > 0 else LazyLinear(outputs, bias, glorot)
    )


def map_features(layer: nn.Module, features: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Two factors whose product is layer(features), which has `width` columns."""
    if is_just(Linear, layer) and layer.bias is None and features.shape[1] <= width:
        return features, layer.weight.T
    # The features shrink, or what stands in the layer's place may not be linear.
    mapped = layer(features)
    return mapped, torch.eye(width, dtype=mapped.dtype, device=mapped.device)
