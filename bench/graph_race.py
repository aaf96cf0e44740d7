"""The race of graph layers: a training step, with a new list of edges each time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

Timed: TypeAlias = Callable[[], Any]


@dataclass
class Case:
    layer: str
    nodes: int = 20_000
    edges: int = 300_000
    heads: int = 4
    channels: int = 32
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def flops(self) -> int:
        """Of the six products along the edges."""
        return 12 * self.edges * self.heads * self.channels


CASES = {
    "transformer": Case("TransformerConv"),
    "transformer+edges": Case("TransformerConv", options={"edge_dim": 16}),
    "gat": Case("GATConv"),
    "gat+edges": Case("GATConv", options={"edge_dim": 16}),
    "gat+dropout": Case("GATConv", heads=8, channels=8, options={"dropout": 0.6}),
    "gatv2": Case("GATv2Conv"),
    "gatv2+edges": Case("GATv2Conv", options={"edge_dim": 16}),
    "molecules": Case("TransformerConv", 800, 1600),
    "molecules-gat": Case("GATConv", 800, 1600),
    "molecules-gatv2+edges": Case("GATv2Conv", 800, 1600, options={"edge_dim": 16}),
}
NAMES = list(CASES)
make_case = CASES.__getitem__


def pyg_layers() -> ModuleType:
    import torch

    # PyG 2.8 needs it to import, and PyTorch 2.16 has dropped it.
    vars(torch.jit).setdefault("script", lambda function, *_, **__: function)
    import torch_geometric.nn

    layers: ModuleType = torch_geometric.nn
    return layers


def training_step(case: Case, layers: ModuleType, compiles: bool = False) -> Timed:
    import torch

    rng = np.random.default_rng(0)
    # A few nodes get far more edges than the others.
    ends = case.nodes * rng.random((2, case.edges)) ** [[1], [2]]
    edge_index = torch.from_numpy(ends.astype(np.int64))
    torch.manual_seed(0)
    width = case.heads * case.channels
    x, grad = torch.randn(2, case.nodes, width)
    has_features = "edge_dim" in case.options
    edge_attr = torch.randn(case.edges, case.options["edge_dim"]) if has_features else None
    layer = getattr(layers, case.layer)(width, case.channels, case.heads, **case.options)
    run = torch.compile(layer, dynamic=True) if compiles else layer

    def step() -> Any:
        layer.zero_grad()
        out = run(x, edge_index.clone(), edge_attr)
        out.backward(grad)
        return out.detach()

    return step


def is_right(case: Case, result: Any) -> bool:
    # A compiled layer draws its dropout another way.
    if "dropout" in case.options:
        return bool(result.isfinite().all())
    return bool(result.allclose(training_step(case, pyg_layers())(), atol=1e-3))


def oarlock(case: Case) -> Timed:
    from oarlock.compat import pyg

    return training_step(case, pyg)


CONTENDERS: dict[str, Callable[[Case], Timed]] = {
    "oarlock": oarlock,
    "pyg": lambda case: training_step(case, pyg_layers()),
    "pyg compiled": lambda case: training_step(case, pyg_layers(), compiles=True),
}
