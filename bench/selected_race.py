"""Keys that are chosen anew in each call, in bfloat16, against two ways to do that in PyTorch.

Contenders are as in attention_contenders.py.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import oarlock as ol
from attention_cases import BACKWARD
from attention_contenders import Timed


class Sizes(NamedTuple):
    new_tokens: int
    tokens: int
    heads: int
    key_heads: int
    head_size: int
    chosen: int
    block_size: int = 1
    # If it is given, the values are the keys' first columns.
    value_size: int | None = None


SIZES = {
    "tokens": Sizes(512, 16_384, 16, 2, 128, 1024),
    "latent": Sizes(64, 16_384, 64, 1, 576, 1024, value_size=512),
    "blocks": Sizes(1024, 16_384, 16, 2, 128, 16, block_size=64),
    "decode": Sizes(1, 131_072, 32, 8, 128, 64, block_size=32),
    "blocks" + BACKWARD: Sizes(2048, 2048, 16, 1, 64, 8, block_size=32),
    "index": Sizes(256, 16_384, 32, 1, 128, 2048),
    "index-decode": Sizes(1, 131_072, 64, 1, 128, 2048),
}
NAMES = list(SIZES)


@dataclass
class Case:
    sizes: Sizes
    backward: bool
    # PyTorch's tensors, with no batch dimension: q, k, v and grad.
    tensors: list[Any]
    # Each query's position, [Lq, 1].
    places: Any
    # A case has indices to attend with, or else weights to choose with.
    indices: Any = None
    weights: Any = None

    @property
    def flops(self) -> int:
        q, _, v, _ = self.tensors
        if self.indices is None:
            return int(2 * q.numel() * self.sizes.tokens)
        pairs = int((self.indices >= 0).sum()) * self.sizes.block_size * len(q) // len(self.indices)
        return int((7 if self.backward else 2) * pairs * (q.shape[2] + v.shape[2]))

    def chosen_keys(self) -> tuple[Any, Any]:
        """[G, Lq, n]: each query's keys, and whether each one counts."""
        import torch

        size = self.sizes.block_size
        keys = (self.indices[..., None] * size + torch.arange(size)).flatten(2)
        return keys.clamp(min=0), (keys >= 0) & (keys <= self.places)

    def scores(self, rows: slice, dtype: Any) -> Any:
        q, k, *_ = self.tensors
        # PyTorch's products are several times slower on strided operands.
        q, weights = (x[:, rows].transpose(0, 1).to(dtype).contiguous() for x in (q, self.weights))
        scores = (weights[:, None] @ (q @ k[0].to(dtype).T).relu_())[:, 0].float()
        is_later = self.places[rows] < self.places.new_tensor(range(k.shape[1]))
        return scores.masked_fill_(is_later, float("-inf"))


def make_case(name: str) -> Case:
    import torch

    sizes = SIZES[name]
    torch.manual_seed(0)
    q = torch.randn(sizes.heads, sizes.new_tokens, sizes.head_size).bfloat16()
    k = torch.randn(sizes.key_heads, sizes.tokens, sizes.head_size).bfloat16()
    v = torch.randn_like(k) if sizes.value_size is None else k[..., : sizes.value_size]
    tensors = [q, k, v, torch.randn_like(q[..., : v.shape[2]])]
    places = torch.arange(sizes.tokens - sizes.new_tokens, sizes.tokens)[:, None]
    case = Case(sizes, name.endswith(BACKWARD), tensors, places)
    if name.startswith("index"):
        case.weights = torch.randn_like(q[..., 0])
        return case
    # All queries like some blocks, so neighbours share about half of their choices.
    shape = sizes.key_heads if sizes.block_size > 1 else 1, 1, sizes.tokens // sizes.block_size
    scores = 1.5 * torch.randn(shape) + torch.randn(shape[0], sizes.new_tokens, shape[2])
    ahead = torch.arange(shape[2]) - places // sizes.block_size
    scores = scores.masked_fill(ahead > 0, -torch.inf).masked_fill(ahead == 0, torch.inf)
    best = scores.topk(sizes.chosen)
    case.indices = best.indices.masked_fill(best.values.isneginf(), -1).int()
    return case


def is_right(case: Case, result: Any) -> bool:
    """Going by the last query."""
    import torch

    if case.indices is None:
        best = case.scores(slice(-1, None), torch.float32).topk(case.sizes.chosen).indices
        return bool(torch.isin(result[0, -1], best).float().mean() > 0.98)
    q, k, v, _ = (x[-1].double() for x in case.tensors)
    keys, counts = (own[-1, -1] for own in case.chosen_keys())
    weights = (k[keys[counts]] @ q[-1] / q.shape[1] ** 0.5).softmax(0)
    expected = weights @ v[keys[counts]]
    return bool((result[-1, -1] - expected).norm() < 0.02 * expected.norm())


def _timed(case: Case, attend: Callable[[Any, Any, Any], Any]) -> Timed:
    import torch

    *inputs, grad = case.tensors
    if not case.backward:
        return lambda: attend(*inputs)
    leaves = [x.clone().requires_grad_() for x in inputs]

    def run() -> Any:
        out = attend(*leaves)
        torch.autograd.grad(out, leaves, grad)
        return out.detach()

    return run


def oarlock(case: Case) -> Timed:
    q, k, *_ = case.tensors
    options: Any = {"block_size": case.sizes.block_size, "causal": True, "compute": "bfloat16"}
    if case.indices is None:
        count = case.sizes.chosen
        return lambda: ol.top_keys(q, k, count, weights=case.weights, relu=True, **options)
    return _timed(case, lambda q, k, v: ol.selected_attention(q, k, v, case.indices, **options))


def masked(case: Case) -> Timed | None:
    """SDPA with a dense mask that is made from the indices, as transformers does."""
    import torch

    if case.indices is None or case.sizes.value_size is not None:
        return None
    length = case.sizes.tokens

    def attend(q: Any, k: Any, v: Any) -> Any:
        keys, counts = case.chosen_keys()
        mask = keys.new_zeros((*keys.shape[:2], length + 1), dtype=torch.bool)
        mask = mask.scatter_(2, keys.where(counts, length), True)[..., :length]
        if len(mask) > 1:
            mask = mask.repeat_interleave(len(q) // len(mask), 0)
        batch = q[None], k[None], v[None], mask[None]
        return torch.nn.functional.scaled_dot_product_attention(*batch, enable_gqa=True)[0]

    return _timed(case, attend)


def gather(case: Case) -> Timed | None:
    """It copies a few queries' keys at a time, and multiplies in batches."""
    import torch

    if case.indices is None:
        return None
    step = 256 if case.backward else 8

    def attend_head(q: Any, k: Any, v: Any, keys: Any, counts: Any) -> Any:
        parts = []
        for rows, own, counted in zip(*(x.split(step) for x in (q, keys, counts)), strict=True):
            copies = k.index_select(0, own.flatten()).unflatten(0, own.shape)
            scores = (rows @ copies.mT / q.shape[2] ** 0.5).where(counted[:, None], -torch.inf)
            if case.sizes.value_size is None:
                copies = v.index_select(0, own.flatten()).unflatten(0, own.shape)
            parts.append(scores.softmax(-1) @ copies[..., : v.shape[1]])
        return torch.cat(parts).transpose(0, 1)

    def attend(q: Any, k: Any, v: Any) -> Any:
        lists = (own.expand(len(k), -1, -1) for own in case.chosen_keys())
        groups = q.unflatten(0, (len(k), -1)).transpose(1, 2)
        return torch.cat(list(map(attend_head, groups, k, v, *lists)))

    return _timed(case, attend)


def topk(case: Case) -> Timed | None:
    """Eight queries at a time, so that the scores stay in cache."""
    import torch

    if case.indices is not None:
        return None

    def choose(first: int) -> Any:
        scores = case.scores(slice(first, first + 8), torch.bfloat16)
        return scores.topk(case.sizes.chosen, sorted=False).indices

    return lambda: torch.cat(list(map(choose, range(0, case.sizes.new_tokens, 8))))[None]


CONTENDERS: dict[str, Callable[[Case], Timed | None]] = {
    contender.__name__: contender for contender in (oarlock, masked, gather, topk)
}
