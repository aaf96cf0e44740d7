"""Fast tensor operators for every machine: sparse attention and arithmetic, layers, inverses."""

import typing as _typing

from oarlock import _core, _names
from oarlock import extension as extension
from oarlock._arrays.devices import synchronize as synchronize
from oarlock._arrays.devices import to_device as to_device
from oarlock._core import Array as Array
from oarlock._core import BuildError as BuildError
from oarlock._core import DeviceError as DeviceError
from oarlock._core import SingularMatrixError as SingularMatrixError
from oarlock._ops.attention import *
from oarlock._ops.attention_weights import *
from oarlock._ops.cholesky import *
from oarlock._ops.determinant import *
from oarlock._ops.edge_attention import *
from oarlock._ops.elementwise import *
from oarlock._ops.inverse import *
from oarlock._ops.linear import *
from oarlock._ops.products import *
from oarlock._ops.selected import *
from oarlock._ops.solve import *
from oarlock._ops.sparse_arrays import *
from oarlock._prepared.packed_weight import PackedWeight as PackedWeight
from oarlock._prepared.packed_weight import pack_weight as pack_weight
from oarlock._prepared.pattern import Pattern as Pattern
from oarlock._runtime import *

__version__ = _core.version()

# A type checker would take a list that it cannot read for an empty one.
if not _typing.TYPE_CHECKING:
    __all__ = [name for name in dir() if not name.startswith("_")]
    _names.settle(__all__)
