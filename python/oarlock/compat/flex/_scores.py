"""Reading a `score_mod` as attention's scale, soft cap and bias."""

import functools
import math
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from oarlock._libraries.torch_private import is_transformed
from oarlock._prepared.pattern import Pattern
from oarlock.compat.flex._traces import BATCH, HEAD, SCORE, Node, Trace, broadcast_call

SUBJECT = "flex_attention: score_mod"


class Form(NamedTuple):
    """factor · score, or factor · tanh(inner · score), and perhaps a term without the score."""

    factor: float
    inner: float | None = None
    has_term: bool = False


def read_form(trace: Trace) -> Form:
    @functools.cache
    def form_of_node(node: Node) -> Form:
        return Form(1) if node.op is None else _form_of_step(node, form_of)

    def form_of(value: Any) -> Form:
        return form_of_node(value) if _has_score(value) else Form(0, has_term=True)

    if trace.writes:
        _refuse("changes a view or a captured tensor in place")
    # In order, so that a long function makes no deep recursion.
    for node in trace.nodes:
        form_of(node)
    return form_of(trace.result)


def bias_of(trace: Trace, pattern: Pattern, batch: int, heads: int) -> torch.Tensor:
    """[B, H, nnz], where B and H may be 1. A form's term is its value at a score of 0."""
    zero = torch.zeros_like(trace.nodes[0].example).view(1, 1, 1)
    offsets, columns = pattern.to_csr()
    rows, columns = np.zeros(columns.shape, np.int64), columns.astype(np.int64)
    for head in np.ndindex(columns.shape[:-1]):
        count = offsets[head][-1]
        rows[head][:count] = np.arange(pattern.shape[-2]).repeat(np.diff(offsets[head]))
        # Padding repeats a real pair, since the term may be infinite at any other.
        rows[head][count:], columns[head][count:] = rows[head][:1], columns[head][:1]
    pairs = (torch.from_numpy(own).to(zero.device, torch.int64) for own in (rows, columns))
    queries, keys = (own[(None,) * (3 - own.ndim)] for own in pairs)
    items = torch.arange(batch if BATCH in trace.uses else 1, device=zero.device)[:, None, None]
    numbers = torch.arange(heads if HEAD in trace.uses else 1, device=zero.device)[None, :, None]
    if 0 in (pattern.nnz, batch, heads):
        return zero.new_zeros(pattern.nnz)
    bias: torch.Tensor = broadcast_call(trace.function, zero, items, numbers, queries, keys)
    return bias.to(zero.dtype)


def _form_of_step(node: Node, form_of: Any) -> Form:
    name, args, options = node.name, node.args, node.kwargs
    if node.example.ndim != 0 or node.example.dtype not in (torch.float32, torch.float64):
        _refuse(f"makes {node.example.dtype} {list(node.example.shape)} of the score, by {name}")
    if name in ("_to_copy", "alias", "clone"):
        return _scaled(form_of(args[0]), 1)
    if name == "neg":
        return _scaled(form_of(args[0]), -1)
    if name in ("add", "sub", "rsub"):
        first, second = map(form_of, args[1::-1] if name == "rsub" else args[:2])
        alpha = args[2] if len(args) > 2 else options.get("alpha", 1)
        return _sum(first, _scaled(second, alpha if name == "add" else -alpha))
    if name == "mul":
        own, other = args if _has_score(args[0]) else args[::-1]
        return _scaled(form_of(own), _constant(other))
    if name == "div" and options.get("rounding_mode") is None and _constant(args[1]) != 0:
        return _scaled(form_of(args[0]), 1 / _constant(args[1]))
    if name == "tanh":
        inside: Form = form_of(args[0])
        if inside.has_term or inside.inner is not None:
            _refuse("takes tanh of more than a multiple of the score")
        return Form(1, inside.factor)
    if name in ("where", "masked_fill"):
        condition, *ways = args if name == "where" else (args[1], *args[::2])
        form_of(condition)  # It refuses one that depends on the score.
        forms = {form_of(way)._replace(has_term=True) for way in ways if not _hides(way)}
        if len(forms) != 1:
            _refuse(
                f"gives {name} two ways that use the score differently (to hide a pair, replace "
                "its score with -math.inf, or use a mask_mod)"
            )
        return _scaled(forms.pop(), 1)
    _refuse(f"applies {name} to the score")


def _scaled(form: Form, by: float) -> Form:
    return form._replace(factor=form.factor * by)


def _sum(a: Form, b: Form) -> Form:
    if a.factor != 0 and b.factor != 0 and a.inner != b.inner:
        _refuse("adds two functions of the score")
    return Form(a.factor + b.factor, (a if a.factor != 0 else b).inner, a.has_term or b.has_term)


def _has_score(value: Any) -> bool:
    return isinstance(value, Node) and SCORE in value.uses


def _constant(value: Any) -> float:
    if not isinstance(value, Node):
        return float(value)
    if value.uses:
        _refuse(f"scales the score by what depends on {' and '.join(sorted(value.uses))}")
    # It was recorded without gradients, so whether it has one is not known.
    if torch.is_grad_enabled() and (is_transformed() or _may_be_learnt(value)):
        _refuse("scales the score by a tensor that may need a gradient")
    return float(value.example)


def _may_be_learnt(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_may_be_learnt, value))
    if not isinstance(value, Node):
        return False
    return value.example.requires_grad or _may_be_learnt([*value.args, *value.kwargs.values()])


def _hides(value: Any) -> bool:
    """Whether it is a score of -inf, which a bias can give too."""
    if isinstance(value, Node):
        return not value.uses and float(value.example) == -math.inf
    return bool(value == -math.inf)


def _refuse(reason: str) -> NoReturn:
    raise NotImplementedError(
        f"{SUBJECT} {reason}, but it may only scale the score by a constant, cap it with tanh, "
        "and then add a term that does not depend on it"
    )
