"""Packed and converted linear layers in a checkpoint, through transformers' quantizers.

A packed weight is stored as bytes under the float weight's name. So without Oarlock, transformers
refuses it by its size.
"""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from oarlock.torch._converting import convert_linear, restore_packed
from oarlock.torch._linear import TrainableLayer
from oarlock.torch._packed import PackedLinear
from oarlock.transformers._pairs import NAME

_FORMAT_VERSION = 1


def describe_layers(model: PreTrainedModel) -> dict[str, Any] | None:
    """The `quantization_config` to save, if some layer is not a plain float one."""
    packed, modes = [], {}
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, PackedLinear):
            packed.append(_within_base(model, name))
        elif isinstance(layer, TrainableLayer) and layer.compute != "float":
            modes[_within_base(model, name)] = layer.compute
    description = {"quant_method": NAME, "version": _FORMAT_VERSION}
    return description | {"packed": packed, "modes": modes} if packed or modes else None


def _within_base(model: PreTrainedModel, name: str) -> str:
    """So that the checkpoint loads under another head, or none."""
    return name.removeprefix(f"{model.base_model_prefix}.")


@register_quantization_config(NAME)
@dataclass
class _Layers(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(
        self, version: Any = None, packed: Any = None, modes: Any = None, **_: Any
    ) -> None:
        if version != _FORMAT_VERSION or not (isinstance(packed, list) and isinstance(modes, dict)):
            raise ValueError(
                f"oarlock.transformers: the quantization_config has version {version!r}, but this "
                f"version of Oarlock reads only format {_FORMAT_VERSION}, with packed and modes"
            )
        self.quant_method, self.version, self.packed, self.modes = NAME, version, packed, modes


@register_quantizer(NAME)
class _Loader(HfQuantizer):  # type: ignore[misc]
    """The bytes are loaded as a float layer's weight, and the layer is then made a packed one."""

    # So transformers refuses to give it float weights to quantize.
    requires_calibration = True
    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        self._shapes = {}
        for name, layer in self._find(model, set(self.quantization_config.packed)).items():
            self._shapes[name] = layer.weight.shape
            layer.weight = torch.nn.Parameter(torch.empty(0, dtype=torch.uint8), False)
            layer._is_hf_initialized = True
        for prefix, part in model.named_modules():
            ties = getattr(part, "all_tied_weights_keys", {})
            for tie in list(ties.items()):
                if any(self._is_packed(f"{prefix}.{key}".lstrip(".")) for key in tie):
                    del ties[tie[0]]

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        """transformers does not check the size of these."""
        return self._is_packed(param_name)

    def postprocess_model(self, model: Any, **_: Any) -> Any:
        """It leaves no trace of itself, so the model is just as `pack_linear` leaves one."""
        dtype = model.config.dtype
        self.remove_quantization_config(model)
        del model.is_quantized
        modes = self.quantization_config.modes
        for name, layer in self._find(model, modes).items():
            convert_linear(layer, modes[_within_base(model, name)])
        restore_packed(model, self._shapes, dtype)
        for layer in map(model.get_submodule, self._shapes):
            # transformers pads a tied bias to its weight's length, which was that of the bytes.
            if layer.bias is not None and len(layer.bias) > layer.out_features:
                layer.bias.data = layer.bias.data[: layer.out_features].clone()
        return model

    def _is_packed(self, key: str) -> bool:
        layer, _, name = key.rpartition(".")
        return name == "weight" and layer in self._shapes

    @staticmethod
    def _find(model: Any, names: Any) -> dict[str, Any]:
        """Under another head, a name may be that of a module which is no linear layer."""
        return {
            name: own
            for name, own in model.named_modules()
            if _within_base(model, name) in names and isinstance(own, torch.nn.Linear | Conv1D)
        }
