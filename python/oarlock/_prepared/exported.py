"""Patterns and packed weights as the bytes that an exported program carries.

docs/saving.md has the format.
"""

import hashlib
import json
from typing import Any

import numpy as np

from oarlock._arrays.stored import read_state
from oarlock._prepared.packed_weight import PackedWeight
from oarlock._prepared.pattern import Pattern

DIGEST_BYTES = 32
_FORMAT_VERSION = 1
_CLASSES = {"Pattern": Pattern, "PackedWeight": PackedWeight}
_START = DIGEST_BYTES + 8


def to_bytes(content: Any) -> bytearray:
    """`content` is what JSON takes, with patterns and packed weights anywhere in it."""
    arrays = bytearray()

    def describe(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            kind = next(name for name, own in _CLASSES.items() if isinstance(value, own))
            return {"class": kind, "state": value.__getstate__()}
        little = np.ascontiguousarray(value, value.dtype.newbyteorder("<"))
        description = {"array": little.dtype.str, "shape": value.shape, "offset": len(arrays)}
        arrays.extend(little.tobytes() + bytes(-little.nbytes % 8))
        return description

    text = json.dumps({"version": _FORMAT_VERSION, "content": content}, default=describe).encode()
    text += b" " * (-len(text) % 8)
    arrays[:0] = len(text).to_bytes(8, "little") + text
    arrays[:0] = hashlib.sha256(arrays).digest()
    return arrays


def from_bytes(who: str, data: memoryview) -> Any:
    if hashlib.sha256(data[DIGEST_BYTES:]).digest() != data[:DIGEST_BYTES]:
        raise ValueError(f"{who}: the stored data is damaged: it does not match its digest")
    end = _START + int.from_bytes(data[DIGEST_BYTES:_START], "little")
    text = bytes(data[_START:end])
    read_state(who, json.loads(text), _FORMAT_VERSION, ["content"])

    def restore(fields: dict[str, Any]) -> Any:
        match fields:
            case {"array": code, "shape": shape, "offset": offset}:
                return np.ndarray(shape, code, data, end + offset)
            case {"class": kind, "state": state}:
                held: Any = object.__new__(_CLASSES[kind])
                held.__setstate__(state)
                return held
        return fields

    return json.loads(text, object_hook=restore)["content"]
