"""A packed weight as one tensor of bytes, which `weights_only` and safetensors take.

docs/saving.md has the format.
"""

import json
from typing import Any

import numpy as np
import torch

from oarlock._prepared.packed_weight import PackedWeight


def to_tensor(packed: PackedWeight) -> torch.Tensor:
    state = packed.__getstate__()
    values, scales = state.pop("values"), state.pop("scales")
    values = values.astype(values.dtype.newbyteorder("<"), copy=False)
    header = json.dumps(state | {"values": [values.dtype.str, values.shape, scales.shape]})
    # Distributed checkpoints need a size that does not depend on the checksum's digits.
    text = header.ljust(len(header) - len(str(state["checksum"])) + 10).encode()
    of_columns, of_blocks = np.split(scales.reshape(-1), [values.shape[1]])
    parts = [
        np.array([len(text)], "<u8"),
        np.frombuffer(text, np.uint8),
        values,
        of_columns.astype("<f8"),
        of_blocks.astype("<f4"),
    ]
    return torch.from_numpy(np.concatenate([x.reshape(-1).view(np.uint8) for x in parts]))


def from_tensor(key: str, stored: Any) -> PackedWeight:
    try:
        data = stored.cpu().contiguous().numpy().data
        end = 8 + int(np.frombuffer(data, "<u8", 1)[0])
        state = json.loads(bytes(data[8:end]))
        code, (depth, columns), shape_of_scales = state["values"]
        values = np.frombuffer(data, code, depth * columns, end).reshape(depth, columns)
        of_columns = np.frombuffer(data, "<f8", columns, end + values.nbytes)
        of_blocks = np.frombuffer(data[end + values.nbytes + of_columns.nbytes :], "<f4")
        scales = np.concatenate([of_columns, of_blocks]).reshape(shape_of_scales)
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"PackedLinear: the stored {key} is damaged: {error}") from error
    packed = object.__new__(PackedWeight)
    packed.__setstate__(state | {"values": values, "scales": scales})
    return packed
