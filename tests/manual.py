"""The manual's pages, and the code in them."""

import re
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]
_IMPORTS_A_FRAMEWORK = re.compile(r">>> (import|from) .*(torch|jax|paddle|transformers|compat)")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


PAGES = [*sorted(_ROOT.glob("*.md")), *sorted(_ROOT.glob("docs/*.md"))]
FRAMEWORK_PAGES = [x for x in PAGES if _IMPORTS_A_FRAMEWORK.search("".join(blocks(x, "pycon")))]
