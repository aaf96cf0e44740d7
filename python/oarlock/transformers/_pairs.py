"""Which pairs a layer attends to: those of the model's mask, and of the user's pattern."""

from __future__ import annotations

import functools
import pickle
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock import _core
from oarlock._prepared.pattern import TEXT_MAY_GROW, Pattern, require_pattern
from oarlock._prepared.tickets import Ticket
from oarlock.transformers._passes import Era, Pass
from oarlock.transformers._texts import ONE_TEXT, Starts, count_from_starts

NAME = "oarlock"
WHO = f'attn_implementation="{NAME}"'
# The argument that gives one call a pattern.
CALL_PATTERN = "attention_pattern"
# Further than any key can be from a query.
FAR = 2**40
_KINDS_OF_LAYER = 4
_PASSES_KEPT = 4

Shape = tuple[int, int]


class _Band(Pattern):
    """Each step of decoding makes one, and never needs the ticket that is half of its cost."""

    def __init__(self, queries: int, keys: int, left: int, right: int) -> None:
        self._core = _core.Pattern.window((queries, keys), left, right, 1)

    @functools.cached_property
    def _ticket(self) -> Ticket:  # type: ignore[override]
        return Ticket(self._core)


@functools.lru_cache(maxsize=8)
def band(queries: int, keys: int, left: int, right: int) -> Pattern:
    """It is kept, with its plan, for the next step."""
    return _Band(queries, keys, left, right)


class Choice:
    """What `use_pattern` leaves on a model's layers. Pickled models name it."""

    def __init__(self, make_pattern: Callable[[int, int], Pattern]) -> None:
        self.make_pattern = make_pattern
        # By the mask's pattern and the chosen one, for later passes and plans. The newest is first.
        self._recent: dict[tuple[Pattern, Pattern], Pattern] = {}
        # For replays: a digest of each shape's last pattern, and the patterns of the last passes.
        self._eras: dict[Shape, tuple[int, Era]] = {}
        self._kept: deque[dict[Shape, Pattern]] = deque(maxlen=_PASSES_KEPT)

    def __reduce__(self) -> tuple[object, ...]:
        return Choice, (self.make_pattern,)

    def narrow(self, pairs: Pairs, current: Pass) -> Pattern:
        mask = self, pairs.pattern, pairs.first_key, pairs.find_starts
        both: Pattern | None = current.narrowed.get(mask)
        if both is None:
            key = pairs.pattern, self._choose(pairs, current)
            if (both := self._recent.get(key)) is None:
                both = key[0] & key[1]
                self._recent = dict([(key, both), *self._recent.items()][:_KINDS_OF_LAYER])
            current.narrowed[mask] = both
        return both

    def _choose(self, pairs: Pairs, current: Pass) -> Pattern:
        """The mask has the keys from `first_key` on, as a sliding cache forgets the others."""
        queries, keys = pairs.pattern.shape[-2:]
        shape = queries, pairs.first_key + keys
        chosen = whole = self._made(shape, current)
        _require_shape(whole, shape, whole.shape[:-2])

        def pattern_of(*own: int) -> Pattern:
            made = self._made((own[0], own[1]), current)
            if made.shape == whole.shape != (*whole.shape[:-2], *own) and queries == shape[1]:
                # A pattern of one fixed size serves a shorter text with its first positions.
                return made.select(np.arange(own[1] - own[0], own[1]), np.arange(own[1]))
            return _require_shape(made, own, whole.shape[:-2])

        if len(whole.shape) < 4 and (starts := pairs.find_starts()) != ONE_TEXT:
            chosen = count_from_starts(whole, starts, pattern_of)
        if chosen is not whole:
            pairs.require_starts()
        return _from_key(chosen, pairs.first_key)

    def _made(self, shape: Shape, current: Pass) -> Pattern:
        """`make_pattern`'s result, which is asked for once in a pass."""
        made: dict[Shape, Pattern] = current.made.setdefault(self, {})
        if shape in made:
            return made[shape]
        is_replay = current.replayed_node is not None
        kept = [own[shape] for own in list(self._kept) if shape in own] if is_replay else []
        pattern = kept[0] if kept else self._call(shape)
        if is_replay or current.may_be_replayed:
            self._admit(shape, pattern, current)
            if not is_replay and not made:
                self._kept.appendleft(made)
        made[shape] = pattern
        return pattern

    def _call(self, shape: Shape) -> Pattern:
        name = f"make_pattern{shape}"
        token = TEXT_MAY_GROW.set(True)
        try:
            made = self.make_pattern(*shape)
        except TypeError as error:
            raise TypeError(f"use_pattern: {name} failed: {error}") from error
        finally:
            TEXT_MAY_GROW.reset(token)
        return require_pattern("use_pattern", name, made)

    def _admit(self, shape: Shape, pattern: Pattern, current: Pass) -> None:
        digest = hash(pickle.dumps(pattern))
        earlier, era = self._eras.get(shape, (None, Era()))
        if digest != earlier:
            era = Era()
        era.admit(current, f"the result of make_pattern{shape} has changed")
        self._eras[shape] = digest, era


class CallPattern:
    """`attention_pattern`, on its way to the layers."""

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern
        self.was_used = False

    def narrow(self, pairs: Pairs) -> Pattern:
        queries, keys = pairs.pattern.shape[-2:]
        if self.pattern.shape[-2:] != (queries, pairs.first_key + keys):
            raise ValueError(
                f"{WHO}: {CALL_PATTERN} is {list(self.pattern.shape)}, but must be "
                f"[..., {queries}, {pairs.first_key + keys}], for the new tokens and all so far"
            )
        self.was_used = True
        return _within_both(pairs.pattern, self.pattern, pairs.first_key)


@functools.lru_cache(maxsize=_KINDS_OF_LAYER)
def _within_both(of_mask: Pattern, given: Pattern, first_key: int) -> Pattern:
    """It is kept, with its plan, for the other layers and the next call."""
    return of_mask & _from_key(given, first_key)


def _from_key(pattern: Pattern, first_key: int) -> Pattern:
    queries, keys = pattern.shape[-2:]
    return pattern.select(np.arange(queries), np.arange(first_key, keys)) if first_key else pattern


def _require_shape(made: Pattern, shape: tuple[int, ...], heads: tuple[int, ...]) -> Pattern:
    if made.shape != (*heads, *shape):
        needed = [*heads, *shape] if made.shape[-2:] == shape else ["...", *shape]
        raise ValueError(
            f"use_pattern: make_pattern{shape} is {list(made.shape)}, but must be "
            f"[{', '.join(map(str, needed))}]"
        )
    return made


def one_text() -> Starts:
    return ONE_TEXT


@dataclass(eq=False)
class Pairs:
    """A mask, which all the layers of one pass share."""

    # It may have fewer keys than the layer: a static cache's last places are still empty.
    pattern: Pattern
    key_mask: torch.Tensor | NDArray[np.bool_] | None = None
    first_key: int = 0
    # Whether the mask is one that also adds to the scores.
    adds: bool = False
    # Whether the last query may stand anywhere before the last key.
    hides_positions: bool = False
    # Whether the last query is known to stand at the last key.
    lines_up: bool = False
    # Only a pattern needs to know where the texts start.
    find_starts: Callable[[], Any] = one_text
    guesses_starts: bool = False
    _places: dict[tuple[Pattern, int], NDArray[np.int64]] = field(default_factory=dict)

    def require_starts(self) -> None:
        if self.guesses_starts:
            raise NotImplementedError(
                f"{WHO}: attention_mask is [B, H, Lq, Lk] and hides the first keys in the "
                "cache, so it does not tell where the text starts: pass a mask of [B, Lk]"
            )

    def gather(self, pattern: Pattern, dense: torch.Tensor) -> torch.Tensor:
        """From [B, H, Lq, Lk], or what broadcasts to it, a value for each of `pattern`'s pairs."""
        queries, keys = pattern.shape[-2:]
        flat = dense[..., :keys].expand(*dense.shape[:-1], keys).flatten(-2)
        if pattern.shape == (queries, keys) and pattern.nnz == queries * keys == flat.shape[-1]:
            return flat
        key = pattern, 0 if dense.shape[-2] == 1 else keys
        if key not in self._places:
            self._places[key] = _flat_places(*key)
        places = torch.from_numpy(self._places[key]).to(flat.device)
        heads = torch.broadcast_shapes(flat.shape[:-1], places.shape[:-1])
        return flat.expand(*heads, -1).gather(-1, places.expand(*heads, -1))


def _flat_places(pattern: Pattern, row_stride: int) -> NDArray[np.int64]:
    offsets, columns = pattern.to_csr()
    starts = np.arange(pattern.shape[-2]) * row_stride
    places = columns.astype(np.int64)
    for head in np.ndindex(offsets.shape[:-1]):
        places[head][: offsets[head][-1]] += starts.repeat(np.diff(offsets[head]))
    return places
