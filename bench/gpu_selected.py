"""Keys that are chosen from the data, on a GPU, and three ways to attend to them in PyTorch."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.attention import flex_attention as flex

import oarlock as ol
from gpu_attention import Attend, forward, sdpa, with_backward
from gpu_track import Heat, Track
from selected_race import Sizes


class Case(NamedTuple):
    sizes: Sizes
    batch: int = 1
    has_backward: bool = False


CASES = {
    "tokens": Case(Sizes(4096, 65_536, 32, 2, 128, 2048)),
    "tokens, training": Case(Sizes(8192, 8192, 32, 2, 128, 1024), has_backward=True),
    "latent": Case(Sizes(1024, 65_536, 128, 1, 576, 2048, value_size=512)),
    "blocks of 64": Case(Sizes(32_768, 32_768, 32, 2, 128, 16, 64), has_backward=True),
    "blocks of 256": Case(Sizes(8192, 65_536, 32, 8, 128, 8, 256)),
    "decoding, tokens": Case(Sizes(1, 65_536, 32, 8, 128, 2048), batch=32),
    "decoding, blocks of 32": Case(Sizes(1, 65_536, 32, 8, 128, 64, 32), batch=32),
    "decoding, latent": Case(Sizes(1, 65_536, 128, 1, 576, 2048, value_size=512), batch=64),
}
INDEXERS = {
    "index": Case(Sizes(2048, 65_536, 64, 1, 128, 2048)),
    "index, blocks of 64": Case(Sizes(8192, 65_536, 8, 2, 128, 16, 64)),
    "index, decoding": Case(Sizes(1, 131_072, 64, 1, 128, 2048), batch=32),
}
# What a peer may take for its copies of keys, or for its scores.
BYTES_AT_ONCE = 1 << 30


def shrunk(track: Track, case: Case) -> Case:
    if track.shrink == 1:
        return case
    sizes = case.sizes._replace(
        new_tokens=min(case.sizes.new_tokens, 8), tokens=4 * case.sizes.block_size + 32, chosen=3
    )
    return case._replace(sizes=sizes, batch=1)


def places_of(track: Track, sizes: Sizes) -> Any:
    return torch.arange(sizes.tokens - sizes.new_tokens, sizes.tokens, device=track.device)[:, None]


def choose(track: Track, case: Case) -> Any:
    """All queries like some blocks, so neighbours share about half of their choices."""
    sizes = case.sizes
    lists = case.batch, sizes.key_heads if sizes.block_size > 1 else 1
    blocks = -(-sizes.tokens // sizes.block_size)
    scores = 1.5 * track.random(*lists, 1, blocks) + track.random(*lists, sizes.new_tokens, blocks)
    ahead = torch.arange(blocks, device=track.device) - places_of(track, sizes) // sizes.block_size
    best = scores.masked_fill(ahead > 0, -torch.inf).masked_fill(ahead == 0, torch.inf)
    best = best.topk(sizes.chosen)
    return best.indices.masked_fill(best.values.isneginf(), -1).int()


def keys_of(track: Track, sizes: Sizes, indices: Any) -> tuple[Any, Any]:
    """[B, G, Lq, n]: each query's keys, and whether each one counts."""
    offsets = torch.arange(sizes.block_size, device=track.device)
    keys = (indices[..., None] * sizes.block_size + offsets).flatten(3)
    counts = (keys >= 0) & (keys <= places_of(track, sizes))
    return keys.where(counts, 0), counts


def by_gathering(track: Track, sizes: Sizes, indices: Any, q: Any, k: Any, v: Any) -> Any:
    keys, counts = (x.expand(*k.shape[:2], -1, -1) for x in keys_of(track, sizes, indices))
    firsts = torch.arange(k.shape[0] * k.shape[1], device=track.device) * sizes.tokens
    keys = (keys.flatten(0, 1) + firsts[:, None, None]).flatten(0, 1)
    groups = q.unflatten(1, (sizes.key_heads, -1)).transpose(2, 3)
    step = BYTES_AT_ONCE // (keys.shape[1] * sizes.head_size * k.itemsize)
    parts = []
    lists = groups.flatten(0, 2), keys, counts.flatten(0, 2)
    for rows, own, counted in zip(*(x.split(step) for x in lists), strict=True):
        copies = k.flatten(0, 2).index_select(0, own.flatten()).unflatten(0, own.shape)
        scores = (rows / sizes.head_size**0.5 @ copies.mT).where(counted[:, None], -torch.inf)
        if sizes.value_size is None:
            copies = v.flatten(0, 2).index_select(0, own.flatten()).unflatten(0, own.shape)
        parts.append(scores.softmax(-1) @ copies[..., : v.shape[3]])
    return torch.cat(parts).unflatten(0, groups.shape[:3]).transpose(2, 3).flatten(1, 2)


def table_of(sizes: Sizes, indices: Any) -> Any:
    """[B * G, Lq, blocks]: whether a query chose a block."""
    blocks = -(-sizes.tokens // sizes.block_size)
    table = indices.new_zeros((*indices.shape[:3], blocks + 1), dtype=torch.bool)
    table.scatter_(3, indices.where(indices >= 0, blocks).long(), True)
    return table[..., :blocks].flatten(0, 1)


def by_lists(attend: Attend, lists: int, q: Any, k: Any, v: Any) -> Any:
    """The heads of each list are an item of the batch, so that they share a mask."""
    inputs = (x.unflatten(1, (lists, -1)).flatten(0, 1) for x in (q, k, v))
    return attend(*inputs, enable_gqa=True).reshape(q.shape)


def by_masking(track: Track, sizes: Sizes, indices: Any, *inputs: Any) -> Any:
    """As transformers does it."""
    mask = table_of(sizes, indices).repeat_interleave(sizes.block_size, 2)[..., : sizes.tokens]
    mask = mask & (torch.arange(sizes.tokens, device=track.device) <= places_of(track, sizes))
    return by_lists(functools.partial(sdpa, attn_mask=mask[:, None]), indices.shape[1], *inputs)


def compiled_flex(track: Track, sizes: Sizes, indices: Any) -> Attend:
    """Its mask is made beforehand and not timed, although each call has new indices."""
    table, before = table_of(sizes, indices).contiguous(), sizes.tokens - sizes.new_tokens

    def rule(b: Any, h: Any, i: Any, j: Any) -> Any:
        return table[b, i, j // sizes.block_size] & (j <= i + before)

    torch.compiler.reset()
    lengths = sizes.new_tokens, sizes.tokens
    mask = flex.create_block_mask(rule, len(table), None, *lengths, device=track.device)
    attend = functools.partial(torch.compile(flex.flex_attention, dynamic=False), block_mask=mask)
    return functools.partial(by_lists, attend, indices.shape[1])


def peers_for(track: Track, sizes: Sizes, indices: Any) -> dict[str, Attend]:
    peers: dict[str, Attend] = {"gather": functools.partial(by_gathering, track, sizes, indices)}
    if sizes.value_size is None and sizes.new_tokens > 1:
        peers["masked SDPA"] = functools.partial(by_masking, track, sizes, indices)
        # On a CPU it has no gradients.
        if track.device == "cuda":
            peers["FlexAttention"] = compiled_flex(track, sizes, indices)
    return peers


def queries_and_keys(track: Track, case: Case) -> list[Any]:
    sizes = case.sizes
    shapes = (sizes.heads, sizes.new_tokens), (sizes.key_heads, sizes.tokens)
    return [track.random(case.batch, *x, sizes.head_size, dtype=torch.bfloat16) for x in shapes]


def heats_of(track: Track, name: str) -> Iterator[Heat]:
    torch.manual_seed(0)
    case = shrunk(track, CASES[name])
    sizes = case.sizes
    q, k = queries_and_keys(track, case)
    v = torch.randn_like(k) if sizes.value_size is None else k[..., : sizes.value_size]
    grad, indices = torch.randn_like(q[..., : v.shape[3]]), choose(track, case)
    options: Any = {"block_size": sizes.block_size, "causal": True}
    default = functools.partial(ol.selected_attention, indices=indices, **options)
    ours, peers = functools.partial(default, compute="bfloat16"), peers_for(track, sizes, indices)

    def heat(title: str, step: Any, **limit: Any) -> Heat:
        def call(attend: Attend) -> Any:
            return functools.partial(step, attend, [q, k, v], grad)

        calls = {key: call(peer) for key, peer in peers.items()}
        return Heat(title, call(ours), calls, 0.03, default=call(default), **limit)

    pairs = int(keys_of(track, sizes, indices)[1].sum()) * sizes.heads // indices.shape[1]
    if sizes.new_tokens == 1:
        width = sizes.head_size * (2 if sizes.value_size is None else 1)
        yield heat(name, forward, least_bytes=pairs // sizes.heads * sizes.key_heads * width * 2)
        return
    product = pairs * (sizes.head_size + v.shape[3])
    yield heat(name, forward, flops=2 * product)
    if case.has_backward:
        # It would keep all its copies of the keys.
        del peers["gather"]
        yield heat(f"{name}, with backward", with_backward, flops=7 * product)


def best_of_scores(dots: Any, weights: Any, is_later: Any, block_size: int) -> Any:
    scores = (dots.relu().float() * weights[..., None]).sum(3).masked_fill(is_later, -torch.inf)
    return scores.unflatten(3, (-1, block_size)).amax(4)


def by_topk(track: Track, sizes: Sizes, reduce: Any, q: Any, k: Any, weights: Any) -> Any:
    step = max(BYTES_AT_ONCE // (len(q) * sizes.heads * sizes.tokens * q.itemsize), 1)
    keys = torch.arange(sizes.tokens, device=track.device)
    q, weights = (x.unflatten(1, (sizes.key_heads, -1)).transpose(2, 3) for x in (q, weights))
    parts = []
    lists = q.split(step, 2), weights.split(step, 2), places_of(track, sizes).split(step)
    for rows, own, places in zip(*lists, strict=True):
        dots = (rows.flatten(2, 3) @ k.mT).unflatten(2, rows.shape[2:4])
        best = reduce(dots, own, keys > places, sizes.block_size)
        parts.append(best.topk(sizes.chosen, sorted=False).indices)
    return torch.cat(parts, 2)


def share_missed(got: Any, expected: Any) -> float:
    """Of the last query's blocks. The peer rounds its scores, and so chooses a few others."""
    return float(1 - torch.isin(got[-1, -1, -1], expected[-1, -1, -1]).float().mean())


def indexer_heat(track: Track, name: str) -> Heat:
    torch.manual_seed(0)
    case = shrunk(track, INDEXERS[name])
    sizes = case.sizes._replace(tokens=case.sizes.tokens // 64 * 64 or 64)
    q, k = queries_and_keys(track, case._replace(sizes=sizes))
    weights = torch.randn_like(q[..., 0])
    options: Any = {"relu": True, "block_size": sizes.block_size, "causal": True}
    ours = functools.partial(ol.top_keys, q, k, sizes.chosen, weights=weights, **options)
    torch.compiler.reset()
    reduce = torch.compile(best_of_scores, dynamic=False, disable=track.device == "cpu")
    peer = functools.partial(by_topk, track, sizes, reduce, q, k, weights)
    limit: Any = {"flops": 2 * q.numel() * (sizes.tokens - sizes.new_tokens / 2)}
    if sizes.new_tokens == 1:
        limit = {"least_bytes": k.nbytes}
    return Heat(name, ours, {"compiled topk": peer}, 0.15, error=share_missed, **limit)


def selected(track: Track) -> Iterator[Heat]:
    for name in CASES:
        yield from heats_of(track, name)
    for name in INDEXERS:
        yield indexer_heat(track, name)
