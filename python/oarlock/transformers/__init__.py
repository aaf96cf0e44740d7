"""Models of Hugging Face transformers. Checkpoints that use Oarlock open after this import."""

from oarlock._libraries.versions import require_version

require_version("torch")
require_version("transformers")

from transformers import AttentionInterface, AttentionMaskInterface

from oarlock.transformers._attention import attend
from oarlock.transformers._lifetime import watch_models
from oarlock.transformers._masks import make_mask
from oarlock.transformers._pairs import NAME
from oarlock.transformers._switching import use_oarlock, use_pattern

__all__ = ["use_oarlock", "use_pattern"]
use_oarlock.__module__ = use_pattern.__module__ = __name__  # Where users find them.

AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
watch_models()
