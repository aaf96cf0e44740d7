"""Fast tensor operators for every machine: sparse attention and arithmetic, layers, inverses."""

from oarlock import _core, extension
from oarlock._attention import sparse_attention, sparse_attention_backward
from oarlock._core import Array, BuildError, DeviceError, SingularMatrixError
from oarlock._devices import synchronize, to_device
from oarlock._elementwise import (
    add,
    add_backward,
    divide,
    divide_backward,
    multiply,
    multiply_backward,
    subtract,
    subtract_backward,
)
from oarlock._inverse import inverse, inverse_backward, inverse_ex
from oarlock._linear import linear, linear_backward
from oarlock._packed_weight import PackedWeight, pack_weight
from oarlock._pattern import Pattern
from oarlock._runtime import instruction_set, num_threads, set_num_threads
from oarlock._sparse import Csr, RowSparse

__version__ = _core.version()

__all__ = [
    "Array",
    "BuildError",
    "Csr",
    "DeviceError",
    "PackedWeight",
    "Pattern",
    "RowSparse",
    "SingularMatrixError",
    "add",
    "add_backward",
    "divide",
    "divide_backward",
    "extension",
    "instruction_set",
    "inverse",
    "inverse_backward",
    "inverse_ex",
    "linear",
    "linear_backward",
    "multiply",
    "multiply_backward",
    "num_threads",
    "pack_weight",
    "set_num_threads",
    "sparse_attention",
    "sparse_attention_backward",
    "subtract",
    "subtract_backward",
    "synchronize",
    "to_device",
]
