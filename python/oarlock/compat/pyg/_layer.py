"""What the three layers have in common."""

import re
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from oarlock._ops.edge_attention import edge_attention
from oarlock.compat.pyg._edges import Edges
from oarlock.compat.pyg._linear import make_linear, map_features
from oarlock.compat.pyg._message_passing import SETTINGS, FusedLayer

Channels: TypeAlias = int | tuple[int, int]


class AttentionLayer(FusedLayer):
    _glorot: bool

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        heads: int,
        concat: bool,
        dropout: float,
        edge_dim: int | None,
        options: dict[str, Any],
    ) -> None:
        super().__init__()
        who = type(self).__name__
        for name, value in options.items():
            if name not in SETTINGS:
                raise TypeError(f"{who}: the argument {name} is not supported")
            setattr(self, name, value)
        for name, size in {"out_channels": out_channels, "heads": heads}.items():
            if size < 1:
                raise ValueError(f"{who}: {name} is {size}, but must be at least 1")
        if not 0 <= dropout <= 1:
            raise ValueError(f"{who}: dropout is {dropout}, but must be from 0 to 1")
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.heads = heads
        self.concat = concat
        self.dropout = dropout
        self.edge_dim = edge_dim

    def __repr__(self) -> str:
        name = type(self).__name__
        return f"{name}({self.in_channels}, {self.out_channels}, heads={self.heads})"

    def _inputs_of(self, side: int) -> int:
        channels = self.in_channels
        return channels if isinstance(channels, int) else channels[side]

    def _to_heads(self, inputs: int, bias: bool) -> Any:
        return make_linear(inputs, self.heads * self.out_channels, bias=bias, glorot=self._glorot)

    def _reset(self, *names: str) -> None:
        for name in names:
            if (layer := getattr(self, name, None)) is not None:
                layer.reset_parameters()

    def _width(self) -> int:
        """That of the result."""
        return self.out_channels * (self.heads if self.concat else 1)

    def _read_nodes(self, x: Any, needs_targets: bool = True) -> tuple[Tensor, Any]:
        """The sources' features, and the targets'."""
        who = type(self).__name__
        is_pair = isinstance(x, (tuple, list)) and len(x) == 2
        both = x if is_pair else (x, x)
        for side, nodes in enumerate(both):
            name = f"x[{side}]" if is_pair else "x"
            if nodes is None and side == 1 and not needs_targets:
                continue
            if not isinstance(nodes, Tensor):
                raise TypeError(f"{who}: {name} is a {type(nodes).__name__}, but must be a tensor")
            inputs = self._inputs_of(side)
            if nodes.ndim != 2 or 0 < inputs != nodes.shape[1]:
                wanted = inputs if inputs > 0 else "in_channels"
                raise ValueError(
                    f"{who}: {name} is {list(nodes.shape)}, but must be [nodes, {wanted}]"
                )
        return both[0], both[1]

    def _check_features(self, features: Tensor) -> None:
        came = f"{type(self).__name__}: edge_attr is {list(features.shape)}"
        if self.edge_dim is None:
            raise ValueError(f"{came}, but must be None, as the layer has no edge_dim")
        if 0 < self.edge_dim != features.shape[1]:
            raise ValueError(f"{came}, but must have {self.edge_dim} columns, which is edge_dim")

    def _map_edges(self, edges: Edges) -> tuple[Edges, Tensor | None]:
        """The edges, and the map of [F, H, C] that their features still need."""
        if edges.features is None:
            return edges, None
        width = self.heads * self.out_channels
        features, edge_map = map_features(self.lin_edge, edges.features, width)
        return edges._replace(features=features), edge_map.unflatten(1, (self.heads, -1))

    def _split(self, x: Tensor) -> Tensor:
        return x.view(-1, self.heads, self.out_channels)

    def _drops(self) -> bool:
        return self.dropout > 0 if self.training else False

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, edges: Edges, **options: Any
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The result with its heads joined, the weights, and what dropout multiplied those by."""
        shape, dtype = (edges.index.shape[1], self.heads), torch.promote_types(v.dtype, torch.float)
        gains = kept = None
        if self._drops():
            # PyG's own draws, so that one seed gives both the same results.
            gains = kept = nn.functional.dropout(v.new_ones(shape, dtype=dtype), self.dropout)
        if self.explain:
            gains = self._explainers_gains(shape[0]).to(dtype).expand(shape)
            gains = gains if kept is None else gains * kept
        options |= {"edge_features": edges.features, "edge_mask": edges.mask, "gains": gains}
        try:
            out, weights = edge_attention(q, k, v, edges.index, return_weights=True, **options)
        except ValueError as error:
            cause = str(error).partition(": ")[2]
            if edges.is_renumbered:
                cause = re.sub(r"^(edge_index\[\d), \d+\] is", r"\1] has", cause)
            raise ValueError(f"{type(self).__name__}: {cause}") from None
        return out.flatten(1) if self.concat else out.mean(1), weights, kept
