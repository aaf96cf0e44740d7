"""A sparse array as the extension takes and gives it."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from oarlock import _core
from oarlock._arrays.dense import as_array, as_indices
from oarlock._arrays.scalars import integer

# In the order of oarlock::Storage.
DENSE, CSR, CSC, ROW_SPARSE = range(4)


class Parts(NamedTuple):
    storage: int
    offsets: NDArray[Any]  # Row-sparse storage has none, and repeats its indices here.
    indices: NDArray[Any]
    values: NDArray[Any]
    shape: tuple[int, ...]


def read_parts(
    who: str, name: str, storage: int, offsets: Any, indices: Any, values: Any, shape: Any
) -> Parts:
    """Views of the parts of the argument `name`, or with no name, of an array being made."""
    owner = f"{name}'s " if name else ""
    indices = as_indices(who, owner + ("columns" if storage == CSR else "rows"), indices)
    offsets = indices if storage == ROW_SPARSE else as_indices(who, owner + "offsets", offsets)
    values = as_array(who, owner + "values", values)
    return Parts(storage, offsets, indices, values, _read_shape(who, owner + "shape", shape))


def from_coordinates(
    who: str, name: str, rows: Any, columns: Any, values: Any, shape: tuple[int, ...]
) -> Parts:
    """As CSR, in which a vector has one row."""
    rows = as_indices(who, f"{name}'s rows", rows)
    columns = as_indices(who, f"{name}'s columns", columns)
    values = as_array(who, f"{name}'s values", values)
    parts = _core.csr_from_coordinates(who, name, rows, columns, values, (1, *shape)[-2:])
    return Parts(*parts)._replace(shape=shape)


def _read_shape(who: str, name: str, shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(shape)
    except TypeError:
        sizes = (shape,)
    if len(sizes) > _core.MAX_RANK:
        raise ValueError(f"{who}: {name} has {len(sizes)} dimensions, above {_core.MAX_RANK}")
    return tuple(integer(who, name, size) for size in sizes)
