"""A call on NumPy's views of its arrays, dense or sparse, or on a plug-in's own arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock import _core
from oarlock._arrays.dense import as_operand, like
from oarlock._arrays.parts import Parts
from oarlock._arrays.scipy import is_scipy
from oarlock._arrays.sparse import OwnSparse, from_parts, is_sparse, sparse_parts
from oarlock._calls.arguments import read_attributes, read_inputs
from oarlock._calls.definitions import Definition
from oarlock._libraries.loaded import is_dense_tensor, is_torch_sparse


def call(
    definition: Definition,
    arguments: Sequence[Any],
    out: Any,
    unwanted: tuple[str, ...],
    threads: _core.HostThreads | None = None,
) -> tuple[Any, ...]:
    who = definition.name
    read = _read if definition.takes_sparse else as_operand
    values = (*read_inputs(definition, arguments, read), *read_attributes(definition, arguments))
    target = None if out is None else _destination(who, definition.output_names[0], out)
    outputs = definition.operator.run(values, unwanted, target, threads, _core.AS_NUMPY)
    if outputs is None:
        raise TypeError(f"{who}: an argument is a Pattern or PackedWeight that was never made")
    if out is not None:
        return (out,)
    if len(outputs) == 1 and definition.outputs[0].like < 0:
        return (_wrap(outputs[0], arguments[: len(definition.inputs)]),)
    return tuple(map(_wrap, outputs, models_of(definition, arguments)))


def models_of(definition: Definition, arguments: Sequence[Any]) -> list[Sequence[Any]]:
    """For each output, the inputs whose kind of array it takes: all, or one that may be sparse."""
    inputs = arguments[: len(definition.inputs)]
    return [
        [inputs[output.like]] if definition.takes_sparse and output.like >= 0 else inputs
        for output in definition.outputs
    ]


def is_eager(definition: Definition, arguments: Sequence[Any], out: Any) -> bool:
    """Whether no compiler can hold it: it writes in place, or a size may depend on the data."""
    return out is not None or (definition.takes_sparse and any(is_sparse(x) for x in arguments))


def _read(who: str, name: str, value: Any) -> Any:
    if type(value) is not np.ndarray and is_sparse(value):
        return sparse_parts(who, name, value)
    return as_operand(who, name, value)


def _wrap(result: Any, models: Sequence[Any]) -> Any:
    if isinstance(result, tuple):
        return from_parts(result, models)
    if isinstance(result, list):
        return [_wrap(item, models) for item in result]
    for model in () if result is None else models:
        first = model[0] if isinstance(model, list | tuple) and model else model
        if hasattr(first, "__dlpack__"):
            return like(first, result)
    return result


def _destination(who: str, name: str, out: Any) -> Any:
    """As an input is read, but never as a copy, in which the result would be lost."""
    if is_scipy(out) and out.format not in ("csr", "csc"):
        raise TypeError(f"{who}: {name} is in {out.format.upper()} format, but must be CSR or CSC")
    if not is_sparse(out) and not hasattr(out, "__dlpack__"):
        raise TypeError(f"{who}: {name} is a {type(out).__name__}, but must be an array")
    given = out.data if is_scipy(out) else out._parts.values if isinstance(out, OwnSparse) else out
    if is_dense_tensor(given) or is_torch_sparse(given):
        from oarlock._arrays import torch_sparse

        given = torch_sparse.written_values(who, name, given)
    destination = _read(who, name, out)
    written = destination.values if isinstance(destination, Parts) else destination
    if isinstance(written, np.ndarray) and written.size:
        memory = given if isinstance(given, np.ndarray) else np.from_dlpack(given)
        if not np.may_share_memory(memory, written):
            raise ValueError(
                f"{who}: {name} is misaligned or byte-swapped, but must be a plain array"
            )
    return destination
