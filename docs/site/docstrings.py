"""Turns the docstrings, which are written for `help()`, into Markdown."""

import re
import textwrap
from typing import Any

import griffe


def as_markdown(paragraph: str) -> str:
    if paragraph.lstrip().startswith(">>>"):
        return f"```pycon\n{textwrap.dedent(paragraph)}\n```"
    heading, _, body = paragraph.partition("\n")
    if not re.fullmatch(r"\w+:", heading):
        return paragraph
    text = textwrap.dedent(body)
    if heading == "Args:":
        text = re.sub(r"(?m)^(\S[^:]*):", lambda names: f"- `{' '.join(names[1].split())}`:", text)
    return f"**{heading}**\n\n{text}"


class ToMarkdown(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring is not None:
            obj.docstring.value = "\n\n".join(map(as_markdown, obj.docstring.value.split("\n\n")))
