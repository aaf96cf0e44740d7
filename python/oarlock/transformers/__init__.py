"""Hugging Face transformers. After this import, `attn_implementation="oarlock"` works."""

from oarlock._versions import require_version

require_version("torch")
require_version("transformers")

from transformers import AttentionInterface, AttentionMaskInterface  # noqa: E402

from oarlock.transformers._attention import attend  # noqa: E402
from oarlock.transformers._checkpoints import watch_saving_and_loading  # noqa: E402
from oarlock.transformers._masks import make_mask  # noqa: E402
from oarlock.transformers._pairs import NAME  # noqa: E402
from oarlock.transformers._switching import use_pattern  # noqa: E402

__all__ = ["use_pattern"]
use_pattern.__module__ = __name__  # Where users find it.

AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
watch_saving_and_loading()
