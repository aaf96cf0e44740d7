"""TransformerConv."""

from typing import Any

import torch
from torch import Tensor

from oarlock.compat.pyg._edges import read_edges
from oarlock.compat.pyg._layer import AttentionLayer, Channels
from oarlock.compat.pyg._linear import make_linear


class TransformerConv(AttentionLayer):
    """Dot-product attention over each node's incoming edges, with a skip connection.

    Edge features are mapped, and added to each edge's key and value.

    >>> layer = TransformerConv(16, 8, heads=2)
    >>> layer(torch.ones(3, 16), torch.tensor([[0, 1], [2, 2]])).shape
    torch.Size([3, 16])
    """

    _glorot = False

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        beta: bool = False,
        dropout: float = 0.0,
        edge_dim: int | None = None,
        bias: bool = True,
        root_weight: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(in_channels, out_channels, heads, concat, dropout, edge_dim, kwargs)
        self.beta = beta and root_weight
        self.root_weight = root_weight
        width = self._width()
        self.lin_key = self._to_heads(self._inputs_of(0), bias)
        self.lin_query = self._to_heads(self._inputs_of(1), bias)
        self.lin_value = self._to_heads(self._inputs_of(0), bias)
        self.lin_edge = None if edge_dim is None else self._to_heads(edge_dim, bias=False)
        self.lin_skip = make_linear(self._inputs_of(1), width, bias=bias, glorot=False)
        self.lin_beta = make_linear(3 * width, 1, bias=False, glorot=False) if self.beta else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self._reset("lin_key", "lin_query", "lin_value", "lin_edge", "lin_skip", "lin_beta")

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor],
        edge_index: Tensor,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """As in PyG, the weights come back unless the last argument is None, and lack dropout."""
        who = type(self).__name__
        sources, targets = self._read_nodes(x)
        edges = read_edges(who, edge_index, edge_attr)
        q = self._split(self.lin_query(targets))
        k = self._split(self.lin_key(sources))
        v = self._split(self.lin_value(sources))
        if edges.features is not None:
            self._check_features(edges.features)
        elif self.edge_dim is not None:
            raise ValueError(f"{who}: edge_attr is missing, but the layer has an edge_dim")
        edges, edge_map = self._map_edges(edges)
        out, weights, _ = self._attend(q, k, v, edges, key_map=edge_map, value_map=edge_map)
        if self.root_weight:
            root = self.lin_skip(targets)
            if self.lin_beta is None:
                out = out + root
            else:
                gate = self.lin_beta(torch.cat([out, root, out - root], 1)).sigmoid()
                out = torch.lerp(out, root, gate)
        if not isinstance(return_attention_weights, bool):
            return out
        return out, (edge_index, weights.to(v.dtype))
