"""A layer's edges and their features, with self-loops as PyG adds them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

# PyG's names for a reduction, and PyTorch's.
FILLS = {
    "add": "sum",
    "sum": "sum",
    "mean": "mean",
    "min": "amin",
    "amin": "amin",
    "max": "amax",
    "amax": "amax",
    "mul": "prod",
}


class Edges(NamedTuple):
    index: Tensor
    features: Tensor | None
    # False for a self-loop that has been replaced, but not removed.
    mask: Tensor | None = None
    is_renumbered: bool = False


def read_edges(who: str, edge_index: Any, edge_attr: Any) -> Edges:
    if not isinstance(edge_index, Tensor) or edge_index.layout is not torch.strided:
        came = getattr(edge_index, "layout", f"a {type(edge_index).__name__}")
        raise TypeError(
            f"{who}: edge_index is {came}, but must be a dense tensor of [2, E]; "
            "a sparse adjacency matrix is not supported"
        )
    if edge_index.ndim != 2 or edge_index.shape[0] != 2:
        raise ValueError(f"{who}: edge_index is {list(edge_index.shape)}, but must be [2, E]")
    if edge_index.is_floating_point() or edge_index.is_complex() or edge_index.dtype is torch.bool:
        raise TypeError(f"{who}: edge_index is {edge_index.dtype}, but must hold integers")
    if edge_attr is None:
        return Edges(edge_index, None)
    if not isinstance(edge_attr, Tensor):
        raise TypeError(f"{who}: edge_attr is a {type(edge_attr).__name__}, but must be a tensor")
    if edge_attr.ndim not in (1, 2) or edge_attr.shape[0] != edge_index.shape[1]:
        raise ValueError(
            f"{who}: edge_attr is {list(edge_attr.shape)}, but must be "
            f"[{edge_index.shape[1]}, edge_dim], with a row for each edge"
        )
    return Edges(edge_index, edge_attr[:, None] if edge_attr.ndim == 1 else edge_attr)


def with_self_loops(edges: Edges, nodes: int, fill: Any, removes: bool) -> Edges:
    """One loop for each of the first `nodes` takes the place of those that the graph has.

    Unless it `removes` those, it masks them, and no size depends on the data.
    """
    index, features = edges.index, edges.features
    # A loop at a node that does not exist stays, and is refused with the other edges like it.
    mask = (index[0] != index[1]) | (index[0] < 0) | (index[0] >= nodes)
    if features is not None:
        of_loops = _loop_features(features, index[1], mask, nodes, fill)
        features = torch.cat([features[mask] if removes else features, of_loops])
    dtype = torch.promote_types(index.dtype, torch.int32)
    loops = torch.arange(nodes, dtype=dtype, device=index.device).expand(2, -1)
    if removes:
        return Edges(torch.cat([index[:, mask], loops], 1).long(), features, is_renumbered=True)
    return Edges(torch.cat([index, loops], 1), features, torch.cat([mask, mask.new_ones(nodes)]))


def _loop_features(features: Tensor, ends: Tensor, mask: Tensor, nodes: int, fill: Any) -> Tensor:
    width = features.shape[1]
    if isinstance(fill, Tensor):
        return fill.to(features).expand(nodes, width)
    if not isinstance(fill, str):
        return features.new_full((nodes, width), 1 if fill is None else fill)
    # An extra row takes the edges that do not count.
    rows = torch.where(mask & (ends >= 0) & (ends < nodes), ends.long(), nodes)
    reduction = FILLS[fill]
    start = features.new_full((nodes + 1, width), 1 if reduction == "prod" else 0)
    if reduction not in ("sum", "mean"):
        places = rows[:, None].expand(-1, width)
        reduced = start.scatter_reduce(0, places, features, reduction, include_self=fill == "mul")
        return reduced[:nodes]
    sums = start.scatter_add(0, rows[:, None].expand(-1, width), features)[:nodes]
    if reduction == "sum":
        return sums
    counts = rows.new_zeros(nodes + 1).scatter_add(0, rows, torch.ones_like(rows))
    return sums / counts[:nodes, None].clamp(min=1)
