"""Oarlock against PyTorch on a GPU. Each answer is held to the first peer's."""

import argparse
import functools
import warnings
from collections.abc import Iterator

import torch

import oarlock as ol
from gpu_attention import attention
from gpu_selected import selected
from gpu_track import Heat, Track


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


SUITES = {each.__name__: each for each in (attention, selected, inverse, elementwise, linear)}


def report(track: Track, heat: Heat, bytes_per_millisecond: float) -> str:
    results = [call() for call in (heat.ours, heat.default) if call]
    ours = track.milliseconds(heat.ours)
    line = f"{heat.name:38} {ours:8.3f} ms"
    if heat.least_bytes:
        line += f" {heat.least_bytes / ours / bytes_per_millisecond:5.0%} of a copy's speed"
    if heat.flops:
        line += f" {heat.flops / ours / 1e9:4.0f} TFLOP/s"
    if heat.default:
        line += f", by default {track.milliseconds(heat.default):.3f} ms"
    errors: list[float] = []
    for name, call in heat.peers.items():
        try:
            expected = call()
        except RuntimeError as error:  # It lacks this case, or the memory for it.
            print(f"  {name} cannot run {heat.name}: {str(error).splitlines()[0]}")
            continue
        errors = errors or [heat.error(got, expected) for got in results]
        line += f", {track.milliseconds(call) / ours:.2f} x {name}"
    return line + ("" if all(error <= heat.tolerance for error in errors) else " WRONG")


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
                line = f"{heat.name:38} {error} WRONG"
            print(line, flush=True)
            wrong += line.endswith("WRONG")
    if wrong:
        parser.exit(1, f"{wrong} answers are missing, or differ from the peers'\n")


if __name__ == "__main__":
    main()
