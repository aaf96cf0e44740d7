"""Fast tensor operators for every machine, starting with sparse attention."""

from oarlock import _core
from oarlock._attention import sparse_attention, sparse_attention_backward
from oarlock._core import DeviceError
from oarlock._pattern import Pattern
from oarlock._runtime import instruction_set, num_threads, set_num_threads

__version__ = _core.version()

__all__ = [
    "DeviceError",
    "Pattern",
    "instruction_set",
    "num_threads",
    "set_num_threads",
    "sparse_attention",
    "sparse_attention_backward",
]
