"""Train a small graph transformer in PyTorch, with Oarlock's attention and with gather and scatter.

The nodes fall into communities, and most edges stay within one. A node's own features are too noisy
to tell which it is in, so the model has to learn from its neighbours. Both runs start from the same
weights, and their losses should agree.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import torch
from torch import Tensor, nn

import oarlock as ol

# It takes q, k and v, each [nodes, heads, head size].
Attend: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]

COMMUNITIES = 8
DEGREE = 16
WIDTH = 64
HEADS = 4


@dataclass
class Graph:
    features: Tensor
    labels: Tensor
    queries: Tensor  # queries[i] attends to keys[i]
    keys: Tensor


@dataclass
class Run:
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)


def make_graph(nodes: int) -> Graph:
    torch.manual_seed(0)
    labels = torch.arange(nodes) % COMMUNITIES
    queries = torch.arange(nodes).repeat(DEGREE)
    anywhere = torch.randint(nodes, queries.shape)
    within = (anywhere - labels[anywhere] + labels[queries]) % nodes
    keys = torch.where(torch.rand(queries.shape) < 0.8, within, anywhere)
    # A pattern counts a repeated edge once, where scatter would count it twice.
    edges = (queries * nodes + keys).unique()
    features = 0.15 * torch.randn(COMMUNITIES, WIDTH)[labels] + torch.randn(nodes, WIDTH)
    return Graph(features, labels, edges // nodes, edges % nodes)


def with_oarlock(pattern: ol.Pattern, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))  # Views, which are read as they lie.
    return ol.sparse_attention(q, k, v, pattern).transpose(0, 1)


def with_gather_and_scatter(graph: Graph, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    queries, keys = graph.queries, graph.keys
    scores = (q.index_select(0, queries) * k.index_select(0, keys)).sum(-1) * q.shape[-1] ** -0.5
    zeros = q.new_zeros(q.shape[:2])
    places = queries[:, None].expand_as(scores)
    highest = zeros.scatter_reduce(0, places, scores.detach(), "amax", include_self=False)
    weights = (scores - highest.index_select(0, queries)).exp()
    sums = torch.zeros_like(v).index_add(0, queries, weights[..., None] * v.index_select(0, keys))
    return sums / zeros.index_add(0, queries, weights)[..., None]


class Layer(nn.Module):  # type: ignore[misc]
    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.attend = attend
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.project(x).unflatten(1, (3, HEADS, -1)).unbind(1)
        return x + self.mix(self.attend(q, k, v).flatten(1))


def train(graph: Graph, attend: Attend, steps: int) -> Run:
    torch.manual_seed(1)
    model = nn.Sequential(Layer(attend), Layer(attend), nn.Linear(WIDTH, COMMUNITIES))
    optimiser = torch.optim.Adam(model.parameters(), lr=3e-3)
    run = Run()
    for _ in range(steps):
        start = time.perf_counter()
        loss = nn.functional.cross_entropy(model(graph.features), graph.labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        run.seconds.append(time.perf_counter() - start)
        run.losses.append(loss.item())
    return run


def compare(nodes: int, steps: int) -> tuple[Run, Run]:
    graph = make_graph(nodes)
    pattern = ol.Pattern.from_edges(graph.queries, graph.keys, nodes)
    return (
        train(graph, functools.partial(with_oarlock, pattern), steps),
        train(graph, functools.partial(with_gather_and_scatter, graph), steps),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=20_000)
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    if min(options.nodes, options.steps) < 1:
        parser.error("--nodes and --steps must be at least 1")
    runs = compare(options.nodes, options.steps)
    print(f"{'step':>9} {'Oarlock':>10} {'gather and scatter':>20}")
    for step in sorted({*range(0, options.steps, 5), options.steps - 1}):
        print(f"{step:9} {runs[0].losses[step]:10.5f} {runs[1].losses[step]:20.5f}")
    ours, theirs = (1e3 * statistics.median(run.seconds) for run in runs)
    print(f"ms a step {ours:10.1f} {theirs:20.1f}")


if __name__ == "__main__":
    main()
