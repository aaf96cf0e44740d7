"""Attention's cases on a GPU, which are large enough to fill an H100, and its peers there."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as flex

import oarlock as ol
from gpu_track import Heat, Track

Attend = Callable[..., Any]
ALIBI_SLOPE = 2**-10
sdpa = torch.nn.functional.scaled_dot_product_attention


class Case(NamedTuple):
    pattern: ol.Pattern
    # The batch, the query heads, the key heads and the head size.
    sizes: tuple[int, int, int, int]
    # FlexAttention's mask_mod, where that suits the pattern.
    rule: Any = None
    # What makes SDPA take these pairs with no mask.
    unmasked: dict[str, Any] | None = None
    softcap: float | None = None
    dtype: torch.dtype = torch.bfloat16
    # If it is given, Oarlock gets these ranges in place of the pattern.
    key_range: Any = None
    has_alibi: bool = False


def causal(track: Track, *sizes: int) -> Case:
    pattern = ol.Pattern.causal(8192 // track.shrink)
    return Case(pattern, sizes, lambda b, h, i, j: j <= i, {"is_causal": True})  # type: ignore[arg-type]


def window(track: Track, width: int, *sizes: int, **options: Any) -> Case:
    pattern = ol.Pattern.window(16_384 // track.shrink, width - 1)
    return Case(pattern, sizes, lambda b, h, i, j: (j <= i) & (i - j < width), **options)  # type: ignore[arg-type]


def documents(track: Track) -> Case:
    length = 16_384 // track.shrink
    starts = torch.randperm(length - 1)[:11].sort().values + 1
    owners = torch.bucketize(torch.arange(length), starts, right=True)
    pattern = ol.Pattern.documents(owners.bincount()) & ol.Pattern.causal(length)
    owners = owners.to(track.device)
    return Case(pattern, (1, 32, 8, 128), lambda b, h, i, j: (j <= i) & (owners[i] == owners[j]))


def by_ranges(track: Track, case: Case) -> Case:
    """Each of its rows must be one interval."""
    mask = torch.from_numpy(case.pattern.to_mask()).to(track.device)
    firsts = mask.byte().argmax(1)
    return case._replace(key_range=torch.stack([firsts, firsts + mask.sum(1)], 1))


def image(track: Track) -> Case:
    side, size = 128 // min(track.shrink, 8), 13

    def is_near(query: Any, key: Any) -> Any:
        return (query.clamp(size // 2, side - 1 - size // 2) - key).abs() <= size // 2

    def rule(b: Any, h: Any, i: Any, j: Any) -> Any:
        return is_near(i // side, j // side) & is_near(i % side, j % side)

    return Case(ol.Pattern.neighborhood((side, side), size), (4, 16, 16, 64), rule)


def blocks(track: Track) -> Case:
    block = 128 // track.shrink
    chosen = (torch.rand(128, 128) < 0.1) | torch.eye(128, dtype=torch.bool)
    table = chosen.to(track.device)
    pattern = ol.Pattern.blocks(chosen, block)
    return Case(pattern, (2, 16, 16, 128), lambda b, h, i, j: table[i // block, j // block])


def decoding(track: Track, keys: int, *sizes: int) -> Case:
    return Case(ol.Pattern.causal((1, keys // track.shrink)), sizes, unmasked={})  # type: ignore[arg-type]


def edges(track: Track, nodes: int, each: int, *sizes: int) -> Case:
    count = nodes // track.shrink
    ends = torch.arange(count).repeat_interleave(each), torch.randint(count, (count * each,))
    return Case(ol.Pattern.from_edges(*ends, count), sizes)  # type: ignore[arg-type]


CASES: dict[str, Callable[[Track], Case]] = {
    "causal, D 64": lambda track: causal(track, 2, 32, 32, 64),
    "causal, D 128": lambda track: causal(track, 2, 16, 16, 128),
    "causal, D 256": lambda track: causal(track, 2, 8, 8, 256),
    "window 512, D 64": lambda track: window(track, 512, 2, 32, 32, 64),
    "window 1024, D 128": lambda track: window(track, 1024, 2, 16, 16, 128),
    "window 1024, soft cap": lambda track: window(track, 1024, 2, 16, 16, 128, softcap=30),
    "window 512, float32": lambda track: window(track, 512, 1, 16, 16, 64, dtype=torch.float32),
    "documents, GQA": documents,
    "documents, key_range": lambda track: by_ranges(track, documents(track)),
    "window 1024, ALiBi": lambda track: window(track, 1024, 2, 16, 16, 128, has_alibi=True),
    "image": image,
    "blocks of 128": blocks,
    "scattered": lambda track: edges(track, 8192, 32, 2, 16, 16, 64),
    "graph": lambda track: edges(track, 100_000, 16, 1, 8, 8, 32),
    "decoding": lambda track: decoding(track, 8192, 16, 16, 16, 128),
    "decoding, GQA": lambda track: decoding(track, 8192, 32, 32, 8, 128),
    "decoding, GQA, key_range": lambda track: by_ranges(
        track, decoding(track, 8192, 32, 32, 8, 128)
    ),
    "decoding, GQA, one text": lambda track: decoding(track, 262_144, 1, 32, 8, 128),
}


def by_edges(queries: Any, keys: Any, q: Any, k: Any, v: Any) -> Any:
    scores = (q[:, :, queries] * k[:, :, keys]).sum(-1).float() / math.sqrt(q.shape[-1])
    weights = scores.exp()
    totals = weights.new_zeros(q.shape[:-1]).index_add(2, queries, weights)
    terms = (weights / totals[:, :, queries]).to(v.dtype)[..., None] * v[:, :, keys]
    return torch.zeros_like(q).index_add(2, queries, terms)


def by_backend(backend: SDPBackend, *inputs: Any, **options: Any) -> Any:
    with sdpa_kernel(backend):
        return sdpa(*inputs, **options)


def compiled_flex(track: Track, case: Case) -> Attend:
    def cap(score: Any, *indices: Any) -> Any:
        return case.softcap * torch.tanh(score / case.softcap)

    def alibi(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        return score + (j - i) * ALIBI_SLOPE * (h + 1)

    # Or it would stop compiling after a few cases.
    torch.compiler.reset()
    mask = flex.create_block_mask(case.rule, None, None, *case.pattern.shape, device=track.device)
    return functools.partial(
        torch.compile(flex.flex_attention, dynamic=False),
        block_mask=mask,
        score_mod=cap if case.softcap else alibi if case.has_alibi else None,
        enable_gqa=case.sizes[1] > case.sizes[2],
    )


def peers_for(track: Track, case: Case) -> dict[str, Attend]:
    peers: dict[str, Attend] = {}
    grouped = {"enable_gqa": case.sizes[1] > case.sizes[2]}
    if case.unmasked is not None:
        backends = {"FlashAttention-2": "FLASH_ATTENTION", "cuDNN": "CUDNN_ATTENTION"}
        for name, backend in backends.items():
            own = getattr(SDPBackend, backend)
            peers[name] = functools.partial(by_backend, own, **case.unmasked, **grouped)
    elif case.pattern.shape[0] <= 8192 and not case.softcap and not case.has_alibi:
        mask = torch.from_numpy(case.pattern.to_mask()).to(track.device)
        peers["masked SDPA"] = functools.partial(sdpa, attn_mask=mask, **grouped)
    if case.rule is None and case.unmasked is None:
        offsets, keys = (torch.from_numpy(x).to(track.device).long() for x in case.pattern.to_csr())
        queries = torch.repeat_interleave(offsets.diff())
        peers["gather and scatter"] = functools.partial(by_edges, queries, keys)
    # On a CPU it has no gradients.
    if case.rule is not None and track.device == "cuda":
        peers["FlexAttention"] = compiled_flex(track, case)
    return peers


def forward(attend: Attend, inputs: list[Any], grad: Any) -> Any:
    return attend(*inputs)


def with_backward(attend: Attend, inputs: list[Any], grad: Any) -> Any:
    variables = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(attend(*variables), variables, grad)


def heats_of(track: Track, name: str) -> Iterator[Heat]:
    torch.manual_seed(0)
    case = CASES[name](track)
    batch, heads, key_heads, size = case.sizes
    if track.shrink > 1:
        batch, heads, key_heads = 1, heads // key_heads, 1
    queries, keys = case.pattern.shape
    q, grad = (track.random(batch, heads, queries, size, dtype=case.dtype) for _ in range(2))
    k, v = (track.random(batch, key_heads, keys, size, dtype=case.dtype) for _ in range(2))
    options = {"pattern": case.pattern} if case.key_range is None else {"key_range": case.key_range}
    if case.has_alibi:
        slopes = ALIBI_SLOPE * torch.arange(1, heads + 1, device=track.device)
        options["relative_bias"] = slopes[:, None] * torch.arange(-keys, keys + 1).to(slopes)
    default = functools.partial(ol.sparse_attention, **options, softcap=case.softcap)
    compute = "bfloat16" if case.dtype is torch.bfloat16 else "float"
    ours, peers = functools.partial(default, compute=compute), peers_for(track, case)

    def heat(title: str, step: Any, **limit: Any) -> Heat:
        def call(attend: Attend) -> Any:
            return functools.partial(step, attend, [q, k, v], grad)

        calls = {key: call(peer) for key, peer in peers.items()}
        return Heat(title, call(ours), calls, 0.02, default=call(default), **limit)

    if queries == 1:
        yield heat(name, forward, least_bytes=k.nbytes + v.nbytes)
        return
    # As FlashAttention counts: two products forward, and five backward.
    product = 2 * batch * heads * case.pattern.nnz * size
    yield heat(name, forward, flops=2 * product)
    yield heat(f"{name}, with backward", with_backward, flops=7 * product)


def attention(track: Track) -> Iterator[Heat]:
    for name in CASES:
        yield from heats_of(track, name)
