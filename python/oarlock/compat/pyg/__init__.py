"""PyTorch Geometric's attention layers, on every device. Changing the import is enough.

They have PyG's arguments, `state_dict` and results, and do not import it.
"""

from oarlock._libraries.versions import require_version

require_version("torch")

from oarlock.compat.pyg._gat import GATConv, GATv2Conv
from oarlock.compat.pyg._transformer import TransformerConv

__all__ = ["GATConv", "GATv2Conv", "TransformerConv"]
