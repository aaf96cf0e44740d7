"""What the ranks tell each other of their arguments before any keys move."""

import math
from typing import Any, NamedTuple

import torch

from oarlock._arrays.scalars import real
from oarlock._calls.definitions import find
from oarlock._frameworks.calls import Call, Claim, read_constant
from oarlock._frameworks.outlines import Outline, check_outline, outline_of, trace
from oarlock._libraries import torch_private as private
from oarlock._libraries.loaded import has_tangent
from oarlock._prepared.pattern import Pattern, require_pattern
from oarlock.distributed._team import WHO, Team

_DTYPES = torch.float32, torch.float64, torch.float16, torch.bfloat16
_OPTIONS = "scale", "softcap", "dropout"


class Share(NamedTuple):
    """One rank's part of a call. It travels as doubles."""

    queries: int = 0
    keys: int = 0
    pattern_queries: int = 0
    pattern_keys: int = 0
    batch: int = 0
    heads: int = 0
    head_size: int = 0
    value_size: int = 0
    dtype: int = 0
    is_on_cpu: bool = True
    has_mask: bool = False
    needs_gradient: bool = False
    scale: float = 0.0
    softcap: float = 0.0
    dropout: float = 0.0
    # The plan that it has for the pattern, and a number that may become the call's.
    plan: int = 0
    number: int = 0

    @staticmethod
    def from_doubles(row: list[float]) -> "Share":
        fields: list[Any] = [type(default)(x) for default, x in zip(Share(), row, strict=True)]
        return Share(*fields)

    def layout(self) -> str:
        shape = f"[{self.batch}, {self.heads}, Lk, "
        dtype = f"{_DTYPES[self.dtype]}{'' if self.is_on_cpu else ' on a GPU'}"
        return f"{shape}{self.head_size}] and {shape}{self.value_size}] of {dtype}"

    def with_options(self, scale: Any, softcap: Any, dropout: Any) -> "Share":
        return self._replace(
            scale=max(self.head_size, 1) ** -0.5 if scale is None else real(WHO, "scale", scale),
            softcap=math.inf if softcap is None else real(WHO, "softcap", softcap),
            dropout=real(WHO, "dropout", dropout),
        )


def require_plain_autograd(tensors: dict[str, torch.Tensor | None]) -> None:
    """PyTorch would refuse these itself, but at a point where the other ranks cannot be told."""
    given = {name: x for name, x in tensors.items() if x is not None}
    if private.is_in_functorch() or any(map(has_tangent, given.values())):
        raise NotImplementedError(f"{WHO}: neither torch.func nor forward mode is supported")
    if not torch.is_grad_enabled() or not any(x.requires_grad for x in given.values()):
        return
    for name in ("q", "bias"):
        if name in given and given[name].is_inference():
            raise ValueError(f"{WHO}: {name} was made in inference mode, but a gradient needs it")


def describe(q: Any, k: Any, v: Any, pattern: Pattern, team: Team) -> Share:
    require_pattern(WHO, "pattern", pattern)
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{WHO}: {name} is a {type(x).__name__}, but must be PyTorch's tensor")
        if x.layout is not torch.strided or x.is_nested:
            came = "nested" if x.is_nested else x.layout
            raise TypeError(f"{WHO}: {name} is {came}, but must be a dense tensor")
        if x.device.type not in team.device_types:
            raise ValueError(
                f"{WHO}: {name} is on {x.device}, but the group takes {team.device_types}"
            )
        if x.device != q.device:
            raise ValueError(f"{WHO}: {name} is on {x.device}, but q is on {q.device}")
        check_outline(WHO, name, x)
    _hold_to_contract(q, k, v)
    batch, heads, keys, head_size = (1, 1, *k.shape)[-4:]
    query_heads = (1, *q.shape)[-3]
    pattern_batch, pattern_heads = (1, 1, *pattern.shape)[-4:-2]
    if pattern_batch not in (1, batch) or pattern_heads not in (1, query_heads):
        raise ValueError(
            f"{WHO}: pattern is {list(pattern.shape)}, but its leading dimensions must broadcast "
            f"against [{batch}, {query_heads}]"
        )
    return Share(
        queries=q.shape[-2],
        keys=keys,
        pattern_queries=pattern.shape[-2],
        pattern_keys=pattern.shape[-1],
        batch=batch,
        heads=heads,
        head_size=head_size,
        value_size=v.shape[-1],
        dtype=_DTYPES.index(torch.promote_types(k.dtype, v.dtype)),
        is_on_cpu=k.is_cpu,
        needs_gradient=torch.is_grad_enabled() and (k.requires_grad or v.requires_grad),
    )


def _hold_to_contract(*qkv: torch.Tensor) -> None:
    """The kernel's call would too, but would word an error for the fetched keys."""
    outlines = list(map(outline_of, qkv))
    if torch.is_autocast_enabled(qkv[0].device.type) and all(x.dtype in _DTYPES for x in qkv):
        outlines = [x._replace(dtype="float32") for x in outlines]
    definition = find("sparse_attention")
    inputs: list[Any] = [*outlines, Claim([Outline("int64", (1, 1))])]  # The token of any pattern.
    inputs += [None] * (len(definition.inputs) - len(inputs))
    trace(Call(definition, inputs, [None] * len(definition.attributes)))


def read_tensor(name: str, value: Any) -> torch.Tensor:
    is_tensor = isinstance(value, torch.Tensor)
    return value if is_tensor else torch.from_numpy(read_constant(WHO, name, value, "torch").copy())


def read_mask(key_mask: Any, own: Share, device: torch.device) -> torch.Tensor:
    """As bytes, [B, Lk, 1]. Without one, it keeps every key, as another rank may have a mask."""
    if key_mask is None:
        return torch.ones((), dtype=torch.uint8, device=device).expand(own.batch, own.keys, 1)
    mask = read_tensor("key_mask", key_mask)
    if mask.numel() and (mask.is_floating_point() or mask.is_complex()):
        raise TypeError(f"{WHO}: key_mask is {mask.dtype}, but must hold booleans or integers")
    if mask.shape not in ((own.keys,), (1, own.keys), (own.batch, own.keys)):
        raise ValueError(
            f"{WHO}: key_mask is {list(mask.shape)}, but must be [{own.batch}, {own.keys}], for "
            "this rank's keys"
        )
    return (mask != 0).to(device, torch.uint8).expand(own.batch, own.keys)[..., None]


def compare(shares: list[Share]) -> None:
    queries, keys = [share.queries for share in shares], [share.keys for share in shares]
    for rank, share in enumerate(shares):
        if share.layout() != shares[0].layout():
            raise ValueError(
                f"{WHO}: k and v are {share.layout()} on rank {rank}, but {shares[0].layout()} on "
                "rank 0"
            )
        if share.needs_gradient != shares[0].needs_gradient:
            raise ValueError(
                f"{WHO}: k or v needs a gradient on only one of ranks 0 and {rank}, but must on "
                "all or none"
            )
        for name in _OPTIONS:
            own, first = getattr(share, name), getattr(shares[0], name)
            # One rank may have worked out in float32 what another leaves to the default.
            if rank and not math.isclose(own, first, rel_tol=1e-6):
                raise ValueError(
                    f"{WHO}: {name} is {own} on rank {rank} and {first} on rank 0, but must be "
                    "the same on all"
                )
        has_rows = share.pattern_queries in (sum(queries), share.queries)
        if not has_rows or share.pattern_keys != sum(keys):
            raise ValueError(
                f"{WHO}: pattern is [{share.pattern_queries}, {share.pattern_keys}] on rank "
                f"{rank}, but must be [{sum(queries)}, {sum(keys)}] or [{share.queries}, "
                f"{sum(keys)}], as the ranks have {queries} queries and {keys} keys"
            )
