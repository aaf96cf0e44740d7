"""vmap: one call where the definition has batch dimensions to take the new one, else a loop."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from oarlock import _core
from oarlock._frameworks.calls import Apply, Call, flatten, map_value
from oarlock._frameworks.outlines import outline_of, output_outlines
from oarlock._frameworks.owners import functions_for


class Mapper(NamedTuple):
    """What it takes of a framework."""

    apply: Apply
    trace: Callable[[Call], _core.Trace]
    empty: Callable[[Any, str], Any]
    # It runs a function on each slice of some arrays, and stacks the results.
    loop: Callable[[Callable[[Sequence[Any]], Sequence[Any]], Sequence[Any]], Sequence[Any]]


def map_call(call: Call, mapped: Sequence[bool], size: Any, mapper: Mapper) -> Sequence[Any]:
    """The arrays that are `mapped` have a first dimension of `size`, and so do all the outputs."""
    arrays = call.arrays()
    outlines = (
        each._replace(shape=each.shape[1:]) if own else each
        for each, own in zip(map(outline_of, arrays), mapped, strict=True)
    )
    # This also words any error in terms of one example.
    example = mapper.trace(call.with_arrays(outlines))
    outputs = output_outlines(example)
    if any(output.is_open for output in outputs):
        raise TypeError(
            f"{call}: an output's shape depends on the data, but vmap needs one for all"
        )
    if size == 0:
        return [mapper.empty((0, *output.shape), output.dtype) for output in outputs]
    flags = call.with_arrays(mapped).inputs
    if (recipe := example.fold([any(flatten([own])) for own in flags])) is not None:
        whole = _folded(call, mapped, size, *recipe)
        results = zip(mapper.apply(whole), outputs, strict=True)
        return [result.reshape((size, *output.shape)) for result, output in results]

    def run_example(slices: Sequence[Any]) -> Sequence[Any]:
        items = iter(slices)
        own_arrays = (next(items) if own else x for x, own in zip(arrays, mapped, strict=True))
        return mapper.apply(call.with_arrays(own_arrays))

    return mapper.loop(run_example, list(itertools.compress(arrays, mapped)))


def _folded(
    call: Call, mapped: Sequence[bool], size: Any, ranks: Sequence[int | None], batch: Any
) -> Call:
    """One call for all the examples. `Trace.fold` says what `ranks` and `batch` are."""
    flags = iter(mapped)

    def fold(array: Any, rank: int | None) -> Any:
        is_mapped = next(flags)
        if rank is None:
            return array
        own = tuple(array.shape[1:] if is_mapped else array.shape)
        own = (1,) * (rank - len(own)) + own
        array = array.reshape((size if is_mapped else 1, *own))
        broadcast_to = functions_for(array).broadcast_to
        if batch is None:
            return broadcast_to(array, (size, *own))
        return broadcast_to(array, (size, batch, *own[1:])).reshape((size * batch, *own[1:]))

    pairs = zip(call.inputs, ranks, strict=True)
    return call.with_inputs([map_value(functools.partial(fold, rank=rank), x) for x, rank in pairs])
