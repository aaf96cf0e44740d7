"""MkDocs' hooks for what lies outside docs/: the README, the changelog, and linked source files.

The Markdown links to them by their places in the repository, so that it reads well there too.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[2]
PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "docs/site/api.md": "api.md"}
LINK = re.compile(r"(?s)(```.*?```|`[^`]*`)|(?<=\]\()(?!http)([^)#\s]+)")
LANGUAGES = {".cc": "cpp", ".cu": "cuda", ".h": "cpp", ".py": "python", ".sh": "sh"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    sources: set[str] = set()

    def page_for(path: str) -> str:
        if path in PAGES or path.startswith("docs/"):
            return PAGES.get(path, path.removeprefix("docs/"))
        sources.add(path)
        # MkDocs takes a path with a hidden part for one to leave out.
        return f"source/{path.lstrip('.')}.md"

    def relinked(path: str) -> str:
        def replace(link: re.Match[str]) -> str:
            return link[1] or page_for(posixpath.normpath(f"{Path(path).parent}/{link[2]}"))

        return LINK.sub(replace, (ROOT / path).read_text(encoding="utf-8"))

    for page in files.documentation_pages():
        page.content_string = relinked(f"docs/{page.src_uri}")
    for path, name in PAGES.items():
        files.append(File.generated(config, name, content=relinked(path)))
    for path in sorted(sources):
        files.append(File.generated(config, page_for(path), content=listing(ROOT / path)))
    return files


def listing(path: Path) -> str:
    """A page with the text of a file, or of each file in a folder."""
    parts = ["---\nsearch: {exclude: true}\n---", f"# {path.relative_to(ROOT).as_posix()}"]
    for file in sorted(path.glob("*.*")) if path.is_dir() else [path]:
        if file != path:
            parts.append(f"## {file.name}")
        text = file.read_text(encoding="utf-8")
        parts.append(f"````{LANGUAGES.get(file.suffix, 'text')}\n{text}````")
    return "\n\n".join(parts)
