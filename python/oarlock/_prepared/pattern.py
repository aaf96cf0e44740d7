"""Which keys each query attends to."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from oarlock import _core
from oarlock._arrays.dense import as_indices
from oarlock._arrays.scalars import integer, integer_pair
from oarlock._arrays.sparse import is_sparse
from oarlock._arrays.stored import read_state
from oarlock._libraries.untraced import untraced
from oarlock._prepared.grids import flag, read_axes
from oarlock._prepared.masks import dense_mask, sparse_mask_pattern
from oarlock._prepared.rules import pattern_of_rule
from oarlock._prepared.tickets import Ticket

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Size: TypeAlias = int | tuple[int, int]

# The versions of the stored format. A pattern is stored as it is held.
_RUNS_FORMAT, _FORMULAS_FORMAT = 1, 2
# Set while a model asks for a pattern, since its text may not have reached a global token yet.
TEXT_MAY_GROW = ContextVar("TEXT_MAY_GROW", default=False)


class Pattern:
    """An immutable set of (query, key) pairs, of shape [Lq, Lk], [H, Lq, Lk] or [B, H, Lq, Lk].

    It is checked when made and planned on first use, so make it once and reuse it. Order does not
    matter, and a repeated pair counts once. A `shape` is a length or (Lq, Lk). Where those differ,
    `causal`, `window` and `global_tokens` line the last query up with the last key.

    >>> ol.Pattern.window(4096, left=256, right=256) | ol.Pattern.global_tokens(4096, [0])
    Pattern(shape=[4096, 4096], nnz=2043134, density=12.2%)
    """

    __module__ = "oarlock"  # Pickles name the class by where users find it.
    __slots__ = ("__weakref__", "_core", "_ticket")
    _core: _core.Pattern
    _ticket: Ticket

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("Pattern: use a maker, such as Pattern.window or Pattern.from_mask")

    @staticmethod
    @untraced
    def from_csr(offsets: Any, columns: Any, shape: Size | None = None) -> Pattern:
        """Compressed rows: offsets [..., Lq + 1] and columns [..., nnz]. The default is square.

        Columns past a head's last offset are padding.

        >>> ol.Pattern.from_csr([0, 2, 3], [2, 0, 1], shape=(2, 3)).to_mask().astype(int).tolist()
        [[1, 0, 1], [0, 1, 0]]
        """
        who = "Pattern.from_csr"
        offsets, columns = as_indices(who, "offsets", offsets), as_indices(who, "columns", columns)
        if shape is None:
            shape = max(np.atleast_1d(offsets).shape[-1] - 1, 0)
        return _wrap(_core.Pattern.from_csr(offsets, columns, integer_pair(who, "shape", shape)))

    @staticmethod
    @untraced
    def from_mask(mask: Any) -> Pattern:
        """The true entries of a [..., Lq, Lk] mask, or the nonzero ones of a sparse matrix.

        >>> ol.Pattern.from_mask(np.tri(3, dtype=bool)) == ol.Pattern.causal(3)
        True
        """
        who = "Pattern.from_mask"
        if is_sparse(mask):
            return _wrap(sparse_mask_pattern(who, "mask", mask))
        return _wrap(_core.Pattern.from_mask(dense_mask(who, "mask", mask)))

    @staticmethod
    @untraced
    def from_edges(queries: Any, keys: Any, shape: Size) -> Pattern:
        """A graph: queries[i] attends to keys[i]. Both are [n].

        >>> ol.Pattern.from_edges([1, 0, 1], [0, 1, 0], shape=2).to_mask().astype(int).tolist()
        [[0, 1], [1, 0]]
        """
        who = "Pattern.from_edges"
        queries, keys = as_indices(who, "queries", queries), as_indices(who, "keys", keys)
        return _wrap(_core.Pattern.from_edges(queries, keys, integer_pair(who, "shape", shape)))

    @staticmethod
    @untraced
    def from_rule(rule: Callable[[Any, Any], Any], shape: Size) -> Pattern:
        """The pairs where `rule(queries, keys)` is true. It gets NumPy arrays [m, 1] and [1, Lk].

        It is called for a strip of the queries at a time, and so sees every pair.

        >>> ol.Pattern.from_rule(lambda i, j: (i + j) % 2 == 0, (2, 3)).to_mask().astype(int)
        array([[1, 0, 1],
               [0, 1, 0]])
        """
        who = "Pattern.from_rule"
        return _wrap(pattern_of_rule(who, rule, integer_pair(who, "shape", shape)))

    @staticmethod
    @untraced
    def full(shape: Size) -> Pattern:
        """All the pairs.

        >>> ol.Pattern.full((2, 3)).nnz
        6
        """
        return _wrap(_core.Pattern.full(integer_pair("Pattern.full", "shape", shape)))

    @staticmethod
    @untraced
    def causal(shape: Size, *, top_left: bool = False) -> Pattern:
        """Each query attends to itself and to all before it.

        With `top_left`, the first query lines up with the first key, as in PyTorch's `is_causal`.

        >>> ol.Pattern.causal((2, 4)).to_mask().astype(int).tolist()
        [[1, 1, 1, 0], [1, 1, 1, 1]]
        >>> ol.Pattern.causal((2, 4), top_left=True).to_mask().astype(int).tolist()
        [[1, 0, 0, 0], [1, 1, 0, 0]]
        """
        who = "Pattern.causal"
        size = integer_pair(who, "shape", shape)
        return _wrap(_core.Pattern.causal(size, flag(who, "top_left", top_left)))

    @staticmethod
    @untraced
    def neighborhood(
        grid: int | Sequence[int],
        kernel_size: int | Sequence[int],
        dilation: int | Sequence[int] = 1,
        stride: int | Sequence[int] = 1,
        causal: bool | Sequence[bool] = False,
    ) -> Pattern:
        """NATTEN's windows, on a row-major grid of 1 to 3 axes. They shift inward at the edges.

        Each option is one value, or one for each axis. With a `stride`, so many neighbouring
        queries share one window. Along a `causal` axis, a window ends at its query.

        >>> ol.Pattern.neighborhood((3, 4), 2).to_mask()[6].reshape(3, 4).astype(int).tolist()
        [[0, 1, 1, 0], [0, 1, 1, 0], [0, 0, 0, 0]]
        """
        axes = read_axes("Pattern.neighborhood", grid, kernel_size, dilation, stride, causal)
        return _wrap(_core.Pattern.neighborhood(axes))

    @staticmethod
    @untraced
    def window(shape: Size, left: int, right: int = 0, dilation: int = 1) -> Pattern:
        """key = query + t * dilation, for -left <= t <= right.

        >>> ol.Pattern.window(8, left=1, right=1, dilation=2).to_mask()[4].astype(int).tolist()
        [0, 0, 1, 0, 1, 0, 1, 0]
        """
        who = "Pattern.window"
        return _wrap(
            _core.Pattern.window(
                integer_pair(who, "shape", shape),
                integer(who, "left", left),
                integer(who, "right", right),
                integer(who, "dilation", dilation),
            )
        )

    @staticmethod
    @untraced
    def global_tokens(shape: Size, tokens: Any) -> Pattern:
        """The positions in `tokens`, [n], attend to all, and all attend to them.

        A `range` stops at the last key, as a slice does. Under `use_pattern`, so does any list.

        >>> ol.Pattern.global_tokens(3, [0]).to_mask().astype(int).tolist()
        [[1, 1, 1], [1, 0, 0], [1, 0, 0]]
        """
        who = "Pattern.global_tokens"
        size = integer_pair(who, "shape", shape)
        given = as_indices(who, "tokens", tokens)
        may_overrun = isinstance(tokens, range) or TEXT_MAY_GROW.get()
        if may_overrun and given.ndim == 1 and given.dtype.kind in "iu":
            given = given[given < size[1]]
        return _wrap(_core.Pattern.global_tokens(size, given))

    @staticmethod
    @untraced
    def blocks(block_mask: Any, block_size: Size, shape: Size | None = None) -> Pattern:
        """A whole block for each true entry of block_mask, [..., query blocks, key blocks].

        `shape` cuts the last blocks short.

        >>> ol.Pattern.blocks(np.eye(2, dtype=bool), 2, shape=3).to_mask().astype(int).tolist()
        [[1, 1, 0], [1, 1, 0], [0, 0, 1]]
        """
        who = "Pattern.blocks"
        mask = dense_mask(who, "block_mask", block_mask)
        size = integer_pair(who, "block_size", block_size)
        if shape is None:
            return _wrap(_core.Pattern.blocks(mask, size))
        return _wrap(_core.Pattern.cropped_blocks(mask, size, integer_pair(who, "shape", shape)))

    @staticmethod
    @untraced
    def documents(lengths: Any) -> Pattern:
        """Sequences of these lengths, [n], packed end to end. Each attends to all of itself.

        Lengths that differ across a batch are [B, 1, n], and across heads [1, H, n].

        >>> (ol.Pattern.documents([1, 2]) & ol.Pattern.causal(3)).to_mask().astype(int).tolist()
        [[1, 0, 0], [0, 1, 0], [0, 1, 1]]
        """
        return _wrap(_core.Pattern.documents(as_indices("Pattern.documents", "lengths", lengths)))

    @staticmethod
    @untraced
    def stack(patterns: Iterable[Pattern]) -> Pattern:
        """Patterns of one shape along a new first dimension: one for each head, say.

        >>> ol.Pattern.stack(ol.Pattern.window(64, 8, dilation=d) for d in (1, 2, 4)).shape
        (3, 64, 64)
        """
        who = "Pattern.stack"
        if not isinstance(patterns, Iterable):
            raise TypeError(f"{who}: patterns is a {type(patterns).__name__}, but must be a list")
        members = [require_pattern(who, f"patterns[{i}]", each) for i, each in enumerate(patterns)]
        return _wrap(_core.Pattern.stack([member._core for member in members]))

    @property
    def shape(self) -> tuple[int, ...]:
        """(Lq, Lk), after any leading dimensions."""
        return tuple(self._core.shape())

    @property
    def nnz(self) -> int:
        """The number of pairs in the head that has most."""
        return self._core.nnz()

    def to_csr(self) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
        """(offsets [..., Lq + 1], columns [..., nnz]). Columns rise in a row; padding is 0.

        >>> [part.tolist() for part in ol.Pattern.causal(2).to_csr()]
        [[0, 1, 3], [0, 0, 1]]
        """
        return self._core.to_csr()

    def to_mask(self) -> NDArray[np.bool_]:
        """A boolean [..., Lq, Lk].

        >>> ol.Pattern.causal(2).to_mask().tolist()
        [[True, False], [True, True]]
        """
        return self._core.to_mask()

    def index(self, queries: Any, keys: Any) -> NDArray[np.int64]:
        """The places, [..., n], of the pairs (queries[i], keys[i]) in `to_csr()`'s columns.

        A pair that some head lacks is a ValueError.

        >>> ol.Pattern.causal(3).index([2, 1], [0, 1]).tolist()
        [3, 2]
        """
        who = "Pattern.index"
        return self._core.index(as_indices(who, "queries", queries), as_indices(who, "keys", keys))

    @untraced
    def select(self, queries: Any, keys: Any) -> Pattern:
        """The rows `queries`, [m], and the columns `keys`, [n], as a pattern of [..., m, n].

        Both must rise, so the pairs that stay keep their order.

        >>> ol.Pattern.causal(5).select([1, 4], [0, 3, 4]).to_mask().astype(int).tolist()
        [[1, 0, 0], [1, 1, 1]]
        """
        who = "Pattern.select"
        rows, columns = as_indices(who, "queries", queries), as_indices(who, "keys", keys)
        return _wrap(self._core.select(rows, columns))

    def used_keys(self) -> NDArray[np.int64]:
        """The keys that some query of some head attends to, rising.

        >>> ol.Pattern.window((2, 100), left=1).used_keys().tolist()
        [97, 98, 99]
        """
        return self._core.used_keys()

    def density(self, cells: Size) -> NDArray[np.float32]:
        """A picture, [..., rows, columns], of at most `cells`: each cell's share of its pairs.

        >>> ol.Pattern.causal(4).density(2).tolist()
        [[0.75, 0.0], [1.0, 0.75]]
        """
        return self._core.density(integer_pair("Pattern.density", "cells", cells))

    def plot(self, ax: Axes | None = None, *, head: int = 0, cells: Size = 512) -> Axes:
        """Draw one head, counted through the leading dimensions. Needs `oarlock[plot]`.

        >>> ol.Pattern.window(100_000, left=8192).plot().get_xlabel()
        'key'
        """
        from oarlock._prepared.plot import draw_pattern

        return draw_pattern(self, ax, head, cells)

    @untraced
    def __or__(self, other: Pattern) -> Pattern:
        other = require_pattern("Pattern | Pattern", "the right side", other)
        return _wrap(self._core.union(other._core))

    @untraced
    def __and__(self, other: Pattern) -> Pattern:
        other = require_pattern("Pattern & Pattern", "the right side", other)
        return _wrap(self._core.intersection(other._core))

    @untraced
    def __sub__(self, other: Pattern) -> Pattern:
        other = require_pattern("Pattern - Pattern", "the right side", other)
        return _wrap(self._core.difference(other._core))

    @untraced
    def __invert__(self) -> Pattern:
        return _wrap(self._core.complement())

    def __bool__(self) -> bool:
        # Or `a and b` would silently be b alone.
        raise TypeError(
            "Pattern: it is used as a truth value, but has none: combine patterns with &, | and ~, "
            "and test for a missing one with `is None`"
        )

    # Or NumPy would take `mask | pattern` element by element.
    __array_ufunc__ = None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Pattern):
            return NotImplemented
        return self is other or self._core.equals(other._core)

    def __hash__(self) -> int:
        return hash((self.shape, self.nnz))

    def __repr__(self) -> str:
        return self._core.describe()

    def __getstate__(self) -> dict[str, Any]:
        formulas = self._core.to_formulas()
        if formulas is not None:
            return {"version": _FORMULAS_FORMAT, "shape": self.shape, "formulas": formulas}
        return self._state_as_runs()

    def _state_as_runs(self) -> dict[str, Any]:
        run_offsets, runs = self._core.to_runs()
        return {
            "version": _RUNS_FORMAT,
            "shape": self.shape,
            "run_offsets": run_offsets,
            "runs": runs,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        who = "Pattern"
        version = state.get("version") if isinstance(state, dict) else None
        has_runs = isinstance(version, int) and version == _RUNS_FORMAT
        version = _RUNS_FORMAT if has_runs else _FORMULAS_FORMAT
        names = ("run_offsets", "runs") if has_runs else ("formulas",)
        *_, shape = read_state(who, state, version, (*names, "shape"))
        if not isinstance(shape, tuple | list):
            raise ValueError(f"{who}: the stored data is damaged: shape is {shape!r}")
        make: Any = _core.Pattern.from_runs if has_runs else _core.Pattern.from_formulas
        arrays = [as_indices(who, name, state[name]) for name in names]
        self._core = make(*arrays, [integer(who, "shape", size) for size in shape])
        self._ticket = Ticket(self._core)


def require_pattern(who: str, name: str, value: Any) -> Pattern:
    if not isinstance(value, Pattern):
        hint = "Pattern.from_mask makes one from a mask or a sparse matrix"
        if isinstance(getattr(value, "pattern", None), Pattern):
            hint = "pass its attribute `pattern`"
        raise TypeError(
            f"{who}: {name} is of type {type(value).__name__}, but must be a Pattern ({hint})"
        )
    return value


def from_runs(offsets: NDArray[Any], runs: NDArray[Any], shape: tuple[int, ...]) -> Pattern:
    return _wrap(_core.Pattern.from_runs(offsets, runs, list(shape)))


def runs_of(pattern: Pattern) -> tuple[NDArray[Any], NDArray[Any]]:
    """What `from_runs` takes."""
    return pattern._core.to_runs()


def _wrap(core: _core.Pattern) -> Pattern:
    pattern = object.__new__(Pattern)
    pattern._core = core
    pattern._ticket = Ticket(core)
    return pattern
