"""`flex_attention`, as a call of `sparse_attention`."""

import math
from typing import Any

import torch
from torch.nn.attention import flex_attention as theirs

from oarlock._libraries.untraced import untraced
from oarlock._ops.attention import sparse_attention
from oarlock._prepared.pattern import Pattern
from oarlock.compat.flex._distances import suits_table, table_of
from oarlock.compat.flex._masks import BlockMask, pattern_for
from oarlock.compat.flex._scores import SUBJECT, bias_of, read_form
from oarlock.compat.flex._traces import Mod, record, require_tensor_operators

_WHO = "flex_attention"
_COMPUTES = {torch.bfloat16: "bfloat16", torch.float16: "float16"}


@untraced
def flex_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Mod | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """PyTorch's function of this name: [B, H, Lq, D], [B, Hkv, Lk, D] and [B, Hkv, Lk, Dv].

    `block_mask` is ours or PyTorch's. `score_mod` may scale the score by a constant, cap it with
    tanh, and then add a term, which may have a gradient. `kernel_options` is ignored.

    >>> x = torch.tensor([0.0, 2.0, 10.0]).view(1, 1, 3, 1)
    >>> mask = create_block_mask(lambda b, h, i, j: j <= i, None, None, 3, 3, "cpu")
    >>> flex_attention(0 * x, x, x, block_mask=mask).flatten().tolist()
    [0.0, 1.0, 4.0]
    """
    _check_tensors(query, key, value, enable_gqa)
    if return_aux is not None and return_lse:
        raise ValueError(f"{_WHO}: return_lse and return_aux are both given, but only one may be")
    if return_aux is not None and return_aux.max_scores:
        raise NotImplementedError(f"{_WHO}: return_aux asks for max_scores, but only lse is kept")
    device = query.device.type
    tensors = [query, *(x.expand(len(query), -1, -1, -1) for x in (key, value))]
    if torch.is_autocast_enabled(device) and query.dtype is not torch.float64:
        tensors = [x.to(torch.get_autocast_dtype(device)) for x in tensors]
    for name, own in zip(("key", "value"), tensors[1:], strict=True):
        if own.dtype is not tensors[0].dtype:
            raise TypeError(
                f"{_WHO}: {name} is {own.dtype}, but must be {query.dtype}, as query is"
            )
    # Autocast would round the bias too.
    with torch.autocast(device, enabled=False):
        out, lse = _attend(tensors, score_mod, block_mask, scale)
    if return_aux is not None:
        return out, theirs.AuxOutput(lse=lse if return_aux.lse else None)
    return (out, lse) if return_lse else out


def _attend(
    tensors: list[torch.Tensor], score_mod: Mod | None, block_mask: Any, scale: float | None
) -> tuple[torch.Tensor, torch.Tensor]:
    (batch, heads, queries, size), keys, dtype = (
        tensors[0].shape,
        tensors[1].shape[2],
        tensors[0].dtype,
    )
    pattern = None if block_mask is None else _read_mask(block_mask, (batch, heads, queries, keys))
    options: dict[str, Any] = {"scale": scale, "compute": _COMPUTES.get(dtype)}
    if score_mod is not None:
        score_type = torch.promote_types(dtype, torch.float32)
        trace = record(SUBJECT, score_mod, tensors[0].device, score_type)
        require_tensor_operators(SUBJECT, trace)
        factor, inner, has_term = read_form(trace)
        options["scale"] = factor * (1 / math.sqrt(max(size, 1)) if scale is None else scale)
        if inner is not None and factor != 0:
            options |= {"scale": options["scale"] * inner, "softcap": abs(factor)}
        if has_term and pattern is None:
            pattern = Pattern.full((queries, keys))
        if has_term and pattern is not None and heads > 0 and suits_table(trace, pattern):
            options |= table_of(trace, pattern, heads)
        elif has_term and pattern is not None:
            options["bias"] = bias_of(trace, pattern, batch, heads)
            # The bias takes q's type, and 16 bits are too few for a term such as a position.
            if dtype in _COMPUTES:
                tensors = [x.float() for x in tensors]
                options["compute"] = "bfloat16" if dtype is torch.bfloat16 else None
    query, key, value = tensors
    out, lse = sparse_attention(query, key, value, pattern, return_lse=True, **options)
    return out.to(dtype), lse


def _check_tensors(query: Any, key: Any, value: Any, enable_gqa: bool) -> None:
    for name, own in {"query": query, "key": key, "value": value}.items():
        if not isinstance(own, torch.Tensor):
            raise TypeError(f"{_WHO}: {name} is of type {type(own).__name__}, but must be a tensor")
        if own.ndim != 4 or len(own) not in (1, len(query)):
            raise ValueError(
                f"{_WHO}: {name} is {list(own.shape)}, but must be [B, H, L, D], where B may be 1"
            )
    if not enable_gqa and key.shape[1] != query.shape[1]:
        raise ValueError(
            f"{_WHO}: key has {key.shape[1]} heads, but must have query's {query.shape[1]}, unless "
            "enable_gqa is true"
        )


def _read_mask(mask: Any, shape: tuple[int, int, int, int]) -> Pattern:
    if not isinstance(mask, BlockMask | theirs.BlockMask):
        raise TypeError(
            f"{_WHO}: block_mask is of type {type(mask).__name__}, but must be a BlockMask"
        )
    own = (1, 1, *mask.shape)[-4:]
    if own[2:] != shape[2:] or 1 != own[0] < shape[0] or own[1] not in (1, shape[1]):
        raise ValueError(
            f"{_WHO}: block_mask is {list(mask.shape)}, but must be {list(shape)}, where the first "
            "two may be 1"
        )
    return pattern_for(_WHO, mask, *shape[:2])
