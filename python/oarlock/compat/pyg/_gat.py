"""GATConv and GATv2Conv, whose scores are additive."""

from typing import Any

import torch
from torch import Tensor, nn

from oarlock.compat.pyg._edges import FILLS, Edges, read_edges, with_self_loops
from oarlock.compat.pyg._layer import AttentionLayer, Channels
from oarlock.compat.pyg._linear import fill_glorot, make_linear


class AdditiveLayer(AttentionLayer):
    _glorot = True

    def _set_options(self, slope: float, adds_loops: bool, fill: Any, residual: bool) -> None:
        is_number = fill is None or isinstance(fill, (int, float, Tensor))
        if not is_number and not (isinstance(fill, str) and fill in FILLS):
            raise ValueError(
                f"{type(self).__name__}: fill_value is {fill!r}, but must be a number, a tensor, "
                f"or one of {list(FILLS)}"
            )
        self.negative_slope = slope
        self.add_self_loops = adds_loops
        self.fill_value = fill
        self.residual = residual

    def _new_vector(self) -> nn.Parameter:
        return nn.Parameter(torch.empty(1, self.heads, self.out_channels))

    def _add_ending(self, bias: bool) -> None:
        inputs, width = self._inputs_of(1), self._width()
        self.res = make_linear(inputs, width, bias=False, glorot=True) if self.residual else None
        self.bias = nn.Parameter(torch.empty(width)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # A layer that has two names is drawn twice, as in PyG.
        self._reset("lin", "lin_src", "lin_dst", "lin_l", "lin_r", "lin_edge", "res")
        for name in ("att", "att_src", "att_dst", "att_edge"):
            if (vector := getattr(self, name, None)) is not None:
                fill_glorot(vector)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _find_residual(self, targets: Any) -> Tensor | None:
        """It comes first, as in PyG, since a lazy layer draws its weights when it is called."""
        return None if self.res is None or targets is None else self.res(targets)

    def _with_loops(self, edges: Edges, nodes: int, returns_weights: Any) -> Edges:
        if edges.features is not None:
            self._check_features(edges.features)
        if not self.add_self_loops:
            return edges
        # Dropout draws as PyG's does only if both have the same edges.
        draws = self._drops() and not torch.compiler.is_compiling()
        removes = bool(returns_weights or draws or self.explain)
        return with_self_loops(edges, nodes, self.fill_value, removes)

    def _finish(
        self, attended: tuple[Any, ...], residual: Any, edges: Edges, returns_weights: Any
    ) -> Any:
        out, weights, gains = attended
        dtype = out.dtype
        if residual is not None:
            out = out + residual
        if self.bias is not None:
            out = out + self.bias
        if not returns_weights:
            return out
        return out, (edges.index, (weights if gains is None else weights * gains).to(dtype))


class GATConv(AdditiveLayer):
    """Graph attention. A score is leaky_relu of one number from each end, and one from the edge.

    >>> layer = GATConv(16, 8, heads=2)
    >>> layer(torch.ones(3, 16), torch.tensor([[0, 1], [2, 2]])).shape
    torch.Size([3, 16])
    """

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        add_self_loops: bool = True,
        edge_dim: int | None = None,
        fill_value: float | Tensor | str = "mean",
        bias: bool = True,
        residual: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(in_channels, out_channels, heads, concat, dropout, edge_dim, kwargs)
        self._set_options(negative_slope, add_self_loops, fill_value, residual)
        is_shared = isinstance(in_channels, int)
        self.lin: Any = self._to_heads(self._inputs_of(0), bias=False) if is_shared else None
        self.lin_src: Any = None if is_shared else self._to_heads(self._inputs_of(0), bias=False)
        self.lin_dst: Any = None if is_shared else self._to_heads(self._inputs_of(1), bias=False)
        self.att_src = self._new_vector()
        self.att_dst = self._new_vector()
        self.lin_edge = None if edge_dim is None else self._to_heads(edge_dim, bias=False)
        self.att_edge = None if edge_dim is None else self._new_vector()
        self._add_ending(bias)

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor | None],
        edge_index: Tensor,
        edge_attr: Tensor | None = None,
        size: tuple[int | None, int | None] | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """As in PyG, the weights come with the edges and their self-loops, and after dropout."""
        who = type(self).__name__
        sources, targets = self._read_nodes(x, needs_targets=False)
        # PyG's layer ignores features that it has no map for.
        edges = read_edges(who, edge_index, None if self.edge_dim is None else edge_attr)
        # PyG's EdgeIndex may know the number of targets, but loses it when loops are added.
        if size is None and targets is None and not self.add_self_loops:
            size = None, getattr(edge_index, "num_cols", None)
        counts = self._count_nodes(sources, targets, size)
        edges = self._with_loops(edges, min(counts), return_attention_weights)
        residual = self._find_residual(targets)
        v = self._split((self.lin or self.lin_src)(sources))
        if targets is sources and self.lin is not None:
            k, q = _dots(v, torch.cat([self.att_src, self.att_dst])).split(1, 2)
        else:
            k = _dots(v, self.att_src)
            if targets is None:
                q = k.new_zeros((counts[1], self.heads, 1))
            else:
                q = _dots(self._split((self.lin or self.lin_dst)(targets)), self.att_dst)
        options = {
            "score_vector": k.new_ones((self.heads, 1)),
            "negative_slope": self.negative_slope,
        }
        edges, edge_map = self._map_edges(edges)
        if edge_map is not None:
            options["key_map"] = _dots(edge_map, self.att_edge)
        attended = self._attend(q, k, v, edges, **options)
        return self._finish(attended, residual, edges, return_attention_weights)

    def _count_nodes(self, sources: Tensor, targets: Any, size: Any) -> tuple[int, int]:
        given = (None, None) if size is None else tuple(size)
        for side, nodes in enumerate((sources, targets)):
            is_known = len(given) == 2 and nodes is not None and given[side] is not None
            if len(given) != 2 or (is_known and given[side] != nodes.shape[0]):
                raise ValueError(
                    f"{type(self).__name__}: size is {size}, but must be the numbers of sources "
                    f"and of targets, and x[{side}] is {list(nodes.shape)}"
                )
        if targets is not None:
            return sources.shape[0], targets.shape[0]
        return sources.shape[0], sources.shape[0] if given[1] is None else given[1]


def _dots(x: Tensor, vectors: Tensor) -> Tensor:
    """[N, H, C] and [n, H, C] -> [N, H, n], with nothing of x's size in between."""
    heads = x.shape[1]
    # One product with a block-diagonal matrix is several times as fast as one for each head.
    own_head = torch.eye(heads, dtype=torch.bool, device=x.device)[:, None, :, None]
    blocks = torch.where(own_head, vectors, 0).flatten(2).flatten(0, 1)
    return nn.functional.linear(x.flatten(1), blocks).unflatten(1, (heads, -1))


class GATv2Conv(AdditiveLayer):
    """Graph attention whose leaky_relu takes the sum of both ends' features, and of the edge's.

    >>> layer = GATv2Conv(16, 8, heads=2)
    >>> layer(torch.ones(3, 16), torch.tensor([[0, 1], [2, 2]])).shape
    torch.Size([3, 16])
    """

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        add_self_loops: bool = True,
        edge_dim: int | None = None,
        fill_value: float | Tensor | str = "mean",
        bias: bool = True,
        share_weights: bool = False,
        residual: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(in_channels, out_channels, heads, concat, dropout, edge_dim, kwargs)
        self._set_options(negative_slope, add_self_loops, fill_value, residual)
        self.share_weights = share_weights
        self.lin_l = self._to_heads(self._inputs_of(0), bias)
        self.lin_r = self.lin_l if share_weights else self._to_heads(self._inputs_of(1), bias)
        self.att = self._new_vector()
        self.lin_edge = None if edge_dim is None else self._to_heads(edge_dim, bias=False)
        self._add_ending(bias)

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor],
        edge_index: Tensor,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """As in PyG, the weights come with the edges and their self-loops, and after dropout."""
        sources, targets = self._read_nodes(x)
        edges = read_edges(type(self).__name__, edge_index, edge_attr)
        nodes = min(sources.shape[0], targets.shape[0])
        edges = self._with_loops(edges, nodes, return_attention_weights)
        residual = self._find_residual(targets)
        v = self._split(self.lin_l(sources))
        q = v if self.share_weights and targets is sources else self._split(self.lin_r(targets))
        options = {"score_vector": self.att[0], "negative_slope": self.negative_slope}
        edges, edge_map = self._map_edges(edges)
        attended = self._attend(q, v, v, edges, key_map=edge_map, **options)
        return self._finish(attended, residual, edges, return_attention_weights)
