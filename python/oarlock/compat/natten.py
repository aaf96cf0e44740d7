"""NATTEN's neighbourhood attention for PyTorch, on every device. Changing the import is enough.

The signatures are those of NATTEN 0.21, with the relative bias `rpb` of its earlier versions.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from oarlock._libraries.untraced import untraced
from oarlock._ops.attention import sparse_attention
from oarlock._prepared.grids import Axis, read_axes
from oarlock._prepared.pattern import Pattern, from_runs, runs_of

__all__ = ["na1d", "na2d", "na3d"]

Sizes: TypeAlias = int | Sequence[int]

_COMPUTES = {torch.bfloat16: "bfloat16", torch.float16: "float16"}
# These choose among NATTEN's own kernels.
_TUNING = {
    "attention_kwargs",
    "backend",
    "q_tile_shape",
    "kv_tile_shape",
    "backward_q_tile_shape",
    "backward_kv_tile_shape",
    "backward_kv_splits",
    "backward_use_pt_reduction",
    "run_persistent_kernel",
    "kernel_schedule",
    "torch_compile",
}
# A model has a few kinds of layer, and may see a few sizes of input.
_KEPT = 32


def _for_rank(rank: int) -> Any:
    who = f"na{rank}d"

    def attend(
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kernel_size: Sizes,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        is_causal: bool | Sequence[bool] | None = False,
        scale: float | None = None,
        additional_keys: torch.Tensor | None = None,
        additional_values: torch.Tensor | None = None,
        *_tuning: Any,
        rpb: torch.Tensor | None = None,
        **tuning: Any,
    ) -> torch.Tensor:
        """Attention within windows. Tensors are [B, *grid, H, D], and so is the result.

        Every query also sees `additional_keys`, [B, n, H, D]. `rpb` is [H, *(2 * kernel_size - 1)].
        The options that choose NATTEN's own kernels are ignored.
        """
        if unknown := tuning.keys() - _TUNING:
            raise TypeError(f"{who}() got an unexpected keyword argument {min(unknown)!r}")
        _check_tensors(who, rank, query, key, value)
        grid = tuple(query.shape[1:-2])
        causal = False if is_causal is None else is_causal
        axes = tuple(read_axes(who, grid, kernel_size, dilation, stride, causal, "is_causal"))
        q, k, v = (x.flatten(1, rank) for x in (query, key, value))
        if additional_keys is not None or additional_values is not None:
            k = _extended(who, "additional_keys", k, additional_keys)
            v = _extended(who, "additional_values", v, additional_values)
            if k.shape[1] != v.shape[1]:
                raise ValueError(
                    f"{who}: additional_values has {v.shape[1] - q.shape[1]} tokens, but must have "
                    f"{k.shape[1] - q.shape[1]}, as additional_keys does"
                )
        pattern = _pattern(who, axes, k.shape[1])
        options: dict[str, Any] = {"scale": scale or None, "compute": _compute_for(query)}
        if rpb is not None:
            options |= _bias_options(who, axes, rpb, q, k.shape[1])
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out = sparse_attention(q, k, v, pattern, **options)
        return out.transpose(1, 2).contiguous().unflatten(1, grid)

    attend.__name__ = attend.__qualname__ = who
    return untraced(attend)


na1d, na2d, na3d = map(_for_rank, (1, 2, 3))


def _compute_for(query: torch.Tensor) -> str | None:
    device = query.device.type
    may_autocast = device != "meta" and query.dtype is not torch.float64
    autocasts = may_autocast and torch.is_autocast_enabled(device)
    return _COMPUTES.get(torch.get_autocast_dtype(device) if autocasts else query.dtype)


def _check_tensors(who: str, rank: int, query: Any, key: Any, value: Any) -> None:
    for name, own in {"query": query, "key": key, "value": value}.items():
        if not isinstance(own, torch.Tensor):
            raise TypeError(f"{who}: {name} is of type {type(own).__name__}, but must be a tensor")
        if own.ndim != rank + 3 or own.shape[:-2] != query.shape[:-2]:
            raise ValueError(
                f"{who}: {name} is {list(own.shape)}, but must be [B, {', '.join('XYZ'[:rank])}, "
                f"H, D], with the same batch and grid for all three (query is {list(query.shape)})"
            )


def _extended(who: str, name: str, tokens: torch.Tensor, more: Any) -> torch.Tensor:
    shape = list(more.shape) if isinstance(more, torch.Tensor) else more
    batch, _, heads, size = tokens.shape
    if not isinstance(more, torch.Tensor) or [*shape[:1], *shape[2:]] != [batch, heads, size]:
        raise ValueError(f"{who}: {name} is {shape}, but must be [{batch}, n, {heads}, {size}]")
    return torch.cat([tokens, more], 1)


@functools.lru_cache(_KEPT)
def _pattern(who: str, axes: tuple[Axis, ...], keys: int) -> Pattern:
    try:
        pattern = Pattern.neighborhood(*zip(*axes, strict=True))
    except ValueError as error:
        raise ValueError(f"{who}: {str(error).partition(': ')[2]}") from None
    tokens = pattern.shape[0]
    if keys == tokens:
        return pattern
    offsets, runs = runs_of(pattern)
    runs = np.insert(runs, offsets[1:], [tokens, keys - tokens, 1], axis=0)
    return from_runs(offsets + np.arange(tokens + 1), runs, (tokens, keys))


def _bias_options(
    who: str, axes: tuple[Axis, ...], rpb: Any, q: torch.Tensor, keys: int
) -> dict[str, Any]:
    shape = [q.shape[2], *(2 * axis[1] - 1 for axis in axes)]
    given = list(rpb.shape) if isinstance(rpb, torch.Tensor) else f"a {type(rpb).__name__}"
    if given != shape:
        raise ValueError(f"{who}: rpb is {given}, but must be {shape}: [H, *(2 * kernel_size - 1)]")
    table = rpb.flatten(1).to(torch.promote_types(q.dtype, torch.float32))
    positions = torch.from_numpy(_positions(axes)).to(q.device)
    if keys == len(positions):
        return {"relative_bias": table, "positions": positions}
    # The additional keys lie past the table's end, which is a zero.
    far = positions.new_full((keys - len(positions),), _positions(axes)[-1] + math.prod(shape[1:]))
    table = torch.nn.functional.pad(table, (1, 1))
    return {"relative_bias": table, "positions": (positions, torch.cat([positions, far]))}


@functools.lru_cache(_KEPT)
def _positions(axes: tuple[Axis, ...]) -> Any:
    positions = np.zeros(1, np.int64)
    for size, kernel_size, dilation, _, _ in axes:
        along = np.arange(size) // dilation
        positions = (positions[:, None] * (2 * kernel_size - 1) + along).ravel()
    return positions
