"""Oarlock, and the best that a user could write without it.

A contender takes a case, does its set-up, and returns the call to time, which gives `out`. It
returns None for a case that it cannot run, or in which it would stand no chance.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

import oarlock as ol
from attention_cases import Array, Case

Timed: TypeAlias = Callable[[], Array] | None

LONGEST_DENSE = 16_384


def timed_in_torch(attend: Callable[..., Any], tensors: list[Any], backward: bool) -> Timed:
    """The last of the tensors is the result's gradient."""
    import torch

    *inputs, grad = tensors
    leaves = [x.clone().requires_grad_(backward) for x in inputs]

    def run() -> Any:
        out = attend(*leaves)
        if backward:
            torch.autograd.grad(out, leaves, grad)
        return out.detach()

    return run


def oarlock(case: Case) -> Timed:
    inputs = case.q, case.k, case.v

    def run() -> Array:
        out, lse = ol.sparse_attention(*inputs, case.pattern, return_lse=True)
        if case.backward:
            ol.sparse_attention_backward(case.grad, *inputs, out, lse, case.pattern)
        return out

    return run


def numpy(case: Case) -> Timed:
    """Dense, with a mask."""
    if case.backward or case.length > LONGEST_DENSE:
        return None
    hidden = ~case.pattern.to_mask()

    def head(q: Array, k: Array, v: Array) -> Array:
        scores = (q * q.shape[1] ** -0.5) @ k.T
        np.copyto(scores, -np.inf, where=hidden)
        scores -= scores.max(axis=1, keepdims=True)
        np.exp(scores, out=scores)
        return np.asarray(scores @ v / scores.sum(axis=1, keepdims=True))

    return lambda: np.stack(list(map(head, case.q[0], case.k[0], case.v[0])))[None]


def _in_torch(case: Case, attend: Callable[..., Any]) -> Timed:
    import torch

    inputs = [torch.from_numpy(x).requires_grad_(case.backward) for x in (case.q, case.k, case.v)]

    def run() -> Array:
        out = attend(*inputs)
        if case.backward:
            torch.autograd.grad(out, inputs, torch.from_numpy(case.grad))
        return np.asarray(out.detach())

    return run


def _additive(mask: Array) -> Any:
    import torch

    return None if mask.all() else torch.from_numpy(np.where(mask, 0, -np.inf).astype(np.float32))


def _pairs(case: Case) -> tuple[Any, Any]:
    import torch

    queries = np.arange(case.length).repeat(np.diff(case.offsets))
    return torch.from_numpy(queries), torch.from_numpy(case.columns).long()


def _has_short_rows(case: Case) -> bool:
    return case.pattern.nnz < 64 * case.length


def sdpa(case: Case) -> Timed:
    """PyTorch's fused dense attention, with a mask or its causal switch."""
    from torch.nn.functional import scaled_dot_product_attention as attend

    if case.length > LONGEST_DENSE:
        return None
    causal = case.name == "causal"
    mask = None if causal else _additive(case.pattern.to_mask())
    return _in_torch(case, lambda q, k, v: attend(q, k, v, mask, is_causal=causal))


def sdpa_chunks(case: Case) -> Timed:
    """The same, for a stretch of queries at a time, over the keys that they use."""
    import torch
    from torch.nn.functional import scaled_dot_product_attention as attend

    if case.name == "causal" or _has_short_rows(case):
        return None
    step = 128 if case.rule else 64
    picks, masks = [], []
    for rows in case.pattern.to_mask().reshape(-1, step, case.length):
        used = np.flatnonzero(rows.any(axis=0))
        unbroken = np.ptp(used) + 1 == len(used)
        picks.append(slice(used[0], used[-1] + 1) if unbroken else torch.from_numpy(used))
        masks.append(_additive(rows[:, used]))

    def in_chunks(q: Any, k: Any, v: Any) -> Any:
        chunks = zip(q.split(step, dim=2), picks, masks, strict=True)
        outs = [attend(rows, k[:, :, pick], v[:, :, pick], mask) for rows, pick, mask in chunks]
        return torch.cat(outs, dim=2)

    return _in_torch(case, in_chunks)


def flex(case: Case) -> Timed:
    """Compiled FlexAttention, which has no backward pass on CPUs."""
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    if case.backward or case.length > LONGEST_DENSE:
        return None
    table = torch.from_numpy(case.pattern.to_mask())
    allows = case.rule or (lambda query, key: table[query, key])
    blocks = create_block_mask(
        lambda batch, head, query, key: allows(query, key),
        B=None,
        H=None,
        Q_LEN=case.length,
        KV_LEN=case.length,
        device="cpu",
        BLOCK_SIZE=128 if case.rule else 64,
    )
    torch.compiler.reset()
    attend = torch.compile(flex_attention)
    return _in_torch(case, lambda q, k, v: attend(q, k, v, block_mask=blocks))


def torch_csr(case: Case) -> Timed:
    """PyTorch's sparse products, with a softmax over each row's entries between them."""
    import torch

    if case.backward:
        return None
    offsets = torch.from_numpy(case.offsets)
    queries, keys = _pairs(case)

    def matrix(values: Any) -> Any:
        return torch.sparse_csr_tensor(offsets, keys, values, case.pattern.shape)

    places = matrix(torch.zeros(len(keys)))

    def head(q: Any, k: Any, v: Any) -> Any:
        scale = q.shape[1] ** -0.5
        scores = torch.sparse.sampled_addmm(places, q, k.T, beta=0, alpha=scale).values()
        scores -= torch.segment_reduce(scores, "max", offsets=offsets)[queries]
        totals = torch.segment_reduce(scores.exp_(), "sum", offsets=offsets)
        return matrix(scores) @ v / totals.unsqueeze(1)

    return _in_torch(case, lambda q, k, v: torch.stack(list(map(head, q[0], k[0], v[0])))[None])


def gather_scatter(case: Case) -> Timed:
    """A message for each edge, as graph libraries do it."""
    import torch

    if not _has_short_rows(case):
        return None
    queries, keys = _pairs(case)

    def by_edges(*inputs: Any) -> Any:
        q, k, v = (x[0].movedim(0, 1).contiguous() for x in inputs)
        scores = torch.linalg.vecdot(q.index_select(0, queries), k.index_select(0, keys))
        scores = scores * q.shape[2] ** -0.5
        targets = queries.unsqueeze(1).expand_as(scores)
        blank = torch.zeros(q.shape[:2])
        tops = blank.scatter_reduce(0, targets, scores.detach(), "amax", include_self=False)
        weights = torch.exp(scores - tops.index_select(0, queries))
        messages = weights.unsqueeze(2) * v.index_select(0, keys)
        sums = torch.zeros_like(v).index_add(0, queries, messages)
        return (sums / blank.index_add(0, queries, weights).unsqueeze(2)).movedim(0, 1)[None]

    return _in_torch(case, by_edges)


CONTENDERS = {
    contender.__name__: contender
    for contender in (oarlock, numpy, sdpa, sdpa_chunks, flex, torch_csr, gather_scatter)
}
