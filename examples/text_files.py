"""The text file that the examples of language models read."""

import sys
from pathlib import Path
from typing import NoReturn


def stop(message: str) -> NoReturn:
    """With one line, and no traceback."""
    print(f"{Path(sys.argv[0]).name}: {message.splitlines()[0]}", file=sys.stderr)
    raise SystemExit(2)


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        stop(f"cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        stop(f"cannot read {path} as UTF-8 text, at byte {error.start}; save it as UTF-8")
    # UTF-16 with no byte order mark passes for UTF-8.
    if "\0" in text:
        stop(f"cannot read {path} as UTF-8 text, since it has null bytes; save it as UTF-8")
    if not text.strip():
        stop(f"{path} has no text")
    return text
