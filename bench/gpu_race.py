"""Oarlock against PyTorch on a GPU. Each answer is held to the first peer's."""

import argparse
import functools
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.attention import flex_attention as flex

import oarlock as ol

Call = Callable[[], Any]


class Heat(NamedTuple):
    name: str
    ours: Call
    peers: Mapping[str, Call]
    tolerance: float
    # What it must read and write, where memory is the limit.
    least_bytes: int = 0


class Track(NamedTuple):
    device: str
    # Sizes are divided by this.
    shrink: int

    def random(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device)

    def milliseconds(self, call: Call) -> float:
        """The median of a few batches of calls, each of about 20 ms, with the host's share."""
        wait = torch.cuda.synchronize if self.device == "cuda" else lambda: None

        def batch(count: int) -> float:
            wait()
            start = time.perf_counter()
            for _ in range(count):
                call()
            wait()
            return (time.perf_counter() - start) * 1e3 / count

        first = batch(1)
        count = min(math.ceil(20 / first), 200)
        return first if self.shrink > 1 else statistics.median(batch(count) for _ in range(5))


def by_edges(queries: Any, keys: Any, q: Any, k: Any, v: Any) -> Any:
    scores = (q[:, :, queries] * k[:, :, keys]).sum(-1).float() / math.sqrt(q.shape[-1])
    weights = scores.exp()
    totals = weights.new_zeros(q.shape[:-1]).index_add(2, queries, weights)
    terms = (weights / totals[:, :, queries]).to(v.dtype)[..., None] * v[:, :, keys]
    return torch.zeros_like(q).index_add(2, queries, terms)


def attention_peers(track: Track, pattern: ol.Pattern, rule: Any) -> dict[str, Any]:
    length = pattern.shape[0]
    peers: dict[str, Any] = {}
    if length <= 8192:
        mask = torch.from_numpy(pattern.to_mask()).to(track.device)
        sdpa = torch.nn.functional.scaled_dot_product_attention
        peers["masked SDPA"] = functools.partial(sdpa, attn_mask=mask)
    if rule is None:
        offsets, columns = (torch.from_numpy(x).to(track.device).long() for x in pattern.to_csr())
        queries = torch.repeat_interleave(offsets.diff())
        peers["gather and scatter"] = functools.partial(by_edges, queries, columns)
    elif track.device == "cuda":  # On a CPU it has no gradients.
        blocks = flex.create_block_mask(rule, None, None, length, length, device=track.device)
        compiled = torch.compile(flex.flex_attention, dynamic=False)
        peers["FlexAttention"] = functools.partial(compiled, block_mask=blocks)
    return peers


def attention(track: Track) -> Iterator[Heat]:
    length, nodes, block = (size // track.shrink for size in (8192, 100_000, 128))
    chosen = (torch.rand(64, 64) < 0.1) | torch.eye(64, dtype=torch.bool)
    table = chosen.to(track.device)

    def edges(count: int, each: int) -> ol.Pattern:
        ends = torch.arange(count).repeat_interleave(each), torch.randint(count, (count * each,))
        return ol.Pattern.from_edges(*ends, count)

    cases = {
        "window": (ol.Pattern.window(length, 511), 64, lambda b, h, i, j: (j <= i) & (i - j < 512)),
        "blocks": (
            ol.Pattern.blocks(chosen, block),
            128,
            lambda b, h, i, j: table[i // block, j // block],
        ),
        "scattered": (edges(length, 32), 64, None),
        "graph": (edges(nodes, 16), 32, None),
    }
    for name, (pattern, size, rule) in cases.items():
        shape = 1, 8, pattern.shape[0], size
        *inputs, grad = (track.random(*shape, dtype=torch.bfloat16) for _ in range(4))
        ours = functools.partial(ol.sparse_attention, pattern=pattern)
        peers = attention_peers(track, pattern, rule)
        for title, step in ((name, forward), (f"{name}, with backward", with_backward)):
            calls = {key: functools.partial(step, own, inputs, grad) for key, own in peers.items()}
            yield Heat(title, functools.partial(step, ours, inputs, grad), calls, 0.05)


def forward(function: Any, inputs: list[Any], grad: Any) -> Any:
    return function(*inputs)


def with_backward(function: Any, inputs: list[Any], grad: Any) -> Any:
    variables = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(function(*variables), variables, grad)[0]


def inverse(track: Track) -> Iterator[Heat]:
    for order in (2, 4, 8, 16, 32, 64, 256, 1024 // track.shrink):
        count = max(16_000_000 // track.shrink**2 // order**2, 1)
        a = track.random(count, order, order) + 3 * order * torch.eye(order, device=track.device)
        peers = {"torch.linalg.inv": functools.partial(torch.linalg.inv, a)}
        yield Heat(f"n = {order}", functools.partial(ol.inverse, a), peers, 1e-4, 2 * a.nbytes)


def elementwise(track: Track) -> Iterator[Heat]:
    side = 16_384 // track.shrink

    def matrix() -> torch.Tensor:
        x = (track.random(side, side) - 1.3).relu_().to_sparse_csr()
        indices = x.crow_indices().int(), x.col_indices().int()
        return torch.sparse_csr_tensor(*indices, x.values(), x.shape)

    def size_of(x: torch.Tensor) -> int:
        return int(x.nbytes if x.layout is torch.strided else 8 * x.values().numel())

    a, b, dense = matrix(), matrix(), track.random(side, side)
    cases = {
        "csr * row": (ol.multiply, dense[:1], lambda: a * dense[:1].expand_as(dense)),
        "csr * column": (
            ol.multiply,
            dense[:, :1].clone(),
            lambda: a * dense[:, :1].expand_as(dense),
        ),
        "csr * dense": (ol.multiply, dense, lambda: a * dense),
        "csr + dense": (ol.add, dense, lambda: dense + a),
        "csr + csr": (ol.add, b, lambda: a + b),
        "csr * csr": (ol.multiply, b, lambda: a * b),
    }
    for name, (function, other, peer) in cases.items():
        ours = functools.partial(function, a, other)
        read = size_of(a) // 2 if name == "csr * dense" else size_of(other)
        yield Heat(name, ours, {"PyTorch": peer}, 1e-6, size_of(a) + read + size_of(ours()))


def linear(track: Track) -> Iterator[Heat]:
    side = 4096 // track.shrink
    modes = ("float", torch.bfloat16), ("float", torch.float32), ("int8", torch.bfloat16)
    for rows in (1, side):
        for compute, dtype in modes:
            x, w = track.random(rows, side, dtype=dtype), track.random(side, side, dtype=dtype)
            packed = ol.pack_weight(w.cpu(), "int8" if compute == "int8" else "float")
            peers = {"torch.matmul": functools.partial(torch.matmul, x, w)}
            name = f"{rows} rows of {str(dtype).removeprefix('torch.')}, {compute}"
            yield Heat(name, functools.partial(ol.linear, x, packed), peers, 0.05)


SUITES = {each.__name__: each for each in (attention, inverse, elementwise, linear)}


def report(track: Track, heat: Heat, bytes_per_millisecond: float) -> str:
    got = heat.ours().to_dense().float()
    ours = track.milliseconds(heat.ours)
    times, errors = {}, []
    for name, call in heat.peers.items():
        try:
            expected = call().to_dense().float()
        except RuntimeError as error:  # It lacks this case, or the memory for it.
            print(f"  {name} cannot run {heat.name}: {str(error).splitlines()[0]}")
            continue
        errors.append(float((got - expected).norm() / expected.norm()))
        times[name] = track.milliseconds(call)
    line = f"{heat.name:32} {ours:9.3f} ms"
    if heat.least_bytes:
        line += f" {heat.least_bytes / ours / bytes_per_millisecond:5.0%} of a copy's speed"
    if times:
        best = min(times, key=times.__getitem__)
        line += f" {times[best] / ours:7.2f} x {best}"
    return line + (" WRONG" if errors and not errors[0] <= heat.tolerance else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operator", choices=SUITES, nargs="?")
    parser.add_argument("--trial", action="store_true", help="only try the script, on the CPU")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Sparse")
    torch.manual_seed(0)
    track = Track("cpu", 64) if options.trial else Track("cuda", 1)
    block = track.random((1 << 27) // track.shrink)
    speed = 2 * block.nbytes / track.milliseconds(block.clone)
    wrong = 0
    for name in [options.operator] if options.operator else SUITES:
        for heat in SUITES[name](track):
            try:
                line = report(track, heat, speed)
            except (ol.DeviceError, MemoryError) as error:
                line = f"{heat.name:32} {error} WRONG"
            print(line, flush=True)
            wrong += line.endswith("WRONG")
    if wrong:
        parser.exit(1, f"{wrong} answers are missing, or differ from the peers'\n")


if __name__ == "__main__":
    main()
