"""Train a small graph transformer in PyTorch, on a new sample of the graph's edges in each step.

The nodes fall into communities, and most edges stay within one. A node's own features are too noisy
to tell which it is in, so the model has to learn from its neighbours. With --against-pyg, the same
model then trains on PyTorch Geometric's layers, and the losses should agree.
"""

import argparse
import statistics
import time
from dataclasses import dataclass, field
from types import ModuleType

import torch
from torch import Tensor, nn

from oarlock.compat import pyg

COMMUNITIES = 8
DEGREE = 16
WIDTH = 64
HEADS = 4
EDGE_FEATURES = 4


@dataclass
class Graph:
    features: Tensor
    labels: Tensor
    edge_index: Tensor  # Sources above targets, in any order and with repeats.
    edge_attr: Tensor


@dataclass
class Run:
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)


def make_graph(nodes: int) -> Graph:
    torch.manual_seed(0)
    labels = torch.arange(nodes) % COMMUNITIES
    targets, anywhere = torch.randint(nodes, (2, nodes * DEGREE))
    within = (anywhere - labels[anywhere] + labels[targets]) % nodes
    stays = torch.rand(len(targets)) < 0.8
    # An edge's features hint at whether it can be trusted.
    edge_attr = stays[:, None] + torch.randn(len(targets), EDGE_FEATURES)
    features = 0.15 * torch.randn(COMMUNITIES, WIDTH)[labels] + torch.randn(nodes, WIDTH)
    return Graph(features, labels, torch.stack([within.where(stays, anywhere), targets]), edge_attr)


class Model(nn.Module):  # type: ignore[misc]
    def __init__(self, library: ModuleType) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            library.TransformerConv(WIDTH, WIDTH // HEADS, HEADS, edge_dim=EDGE_FEATURES)
            for _ in range(2)
        )
        self.classify = nn.Linear(WIDTH, COMMUNITIES)

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> Tensor:
        for layer in self.layers:
            x = nn.functional.gelu(layer(x, edge_index, edge_attr))
        return self.classify(x)


def train(graph: Graph, library: ModuleType, steps: int) -> Run:
    torch.manual_seed(1)
    model = Model(library)
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-2)
    run = Run()
    for _ in range(steps):
        kept = torch.rand(len(graph.edge_attr)) < 0.9
        edges = graph.edge_index[:, kept], graph.edge_attr[kept]
        start = time.perf_counter()
        loss = nn.functional.cross_entropy(model(graph.features, *edges), graph.labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        run.seconds.append(time.perf_counter() - start)
        run.losses.append(loss.item())
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=20_000)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--against-pyg", action="store_true")
    options = parser.parse_args()
    if min(options.nodes, options.steps) < 1:
        parser.error("--nodes and --steps must be at least 1")
    libraries = {"Oarlock": pyg}
    if options.against_pyg:
        # PyG 2.8 needs it to import, and PyTorch 2.16 has dropped it.
        vars(torch.jit).setdefault("script", lambda function, *_, **__: function)
        try:
            import torch_geometric.nn
        except ImportError as error:
            parser.error(f"--against-pyg needs the package torch_geometric: {error}")
        libraries["PyG"] = torch_geometric.nn
    graph = make_graph(options.nodes)
    runs = [train(graph, library, options.steps) for library in libraries.values()]
    print(f"{'step':>9}", *(f"{name:>10}" for name in libraries))
    for step in sorted({*range(0, options.steps, 5), options.steps - 1}):
        print(f"{step:9}", *(f"{run.losses[step]:10.5f}" for run in runs))
    print("ms a step", *(f"{1e3 * statistics.median(run.seconds):10.1f}" for run in runs))


if __name__ == "__main__":
    main()
