"""Searches the paragraphs of a text file: it embeds them all, and reranks the nearest.

It prints its speed beside the stock models'. It needs sentence-transformers.
"""

import argparse
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

import sentence_transformers
import transformers

import oarlock.torch
import oarlock.transformers
from text_files import read_text, stop

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CANDIDATES = 32
SHOWN = 3


class Search(NamedTuple):
    ranked: list[str]
    embedded_a_second: float
    reranked_a_second: float


def paragraphs_of(text: str) -> list[str]:
    return [" ".join(words) for part in re.split(r"\n\s*\n", text) if (words := part.split())]


def search(embedder: Any, reranker: Any, query: str, paragraphs: list[str]) -> Search:
    # A first call pays for reading the weights from their file.
    wanted = embedder.encode(query, normalize_embeddings=True)
    reranker.predict([(query, query)])

    start = time.perf_counter()
    embeddings = embedder.encode(paragraphs, normalize_embeddings=True)
    embedded = time.perf_counter()
    nearest = [paragraphs[place] for place in (-embeddings @ wanted).argsort()[:CANDIDATES]]
    scores = reranker.predict([(query, paragraph) for paragraph in nearest])
    reranked = time.perf_counter()
    ranked = [nearest[place] for place in (-scores).argsort()]
    return Search(
        ranked, len(paragraphs) / (embedded - start), len(nearest) / (reranked - embedded)
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="UTF-8 text, with blank lines between paragraphs")
    parser.add_argument("query")
    parser.add_argument("--embedder", default=EMBEDDER, help="a name on the Hub, or a folder")
    parser.add_argument("--reranker", default=RERANKER, help="a name on the Hub, or a folder")
    options = parser.parse_args(arguments)
    paragraphs = paragraphs_of(read_text(options.file))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        embedder = sentence_transformers.SentenceTransformer(options.embedder, device="cpu")
        reranker = sentence_transformers.CrossEncoder(options.reranker, device="cpu")
    except (OSError, ValueError) as error:
        stop(f"cannot load the models: {error}")
    stock = search(embedder, reranker, options.query, paragraphs)

    try:
        for model in embedder, reranker:
            oarlock.torch.pack_linear(oarlock.transformers.use_oarlock(model))
    except NotImplementedError as error:
        stop(str(error))

    ours = search(embedder, reranker, options.query, paragraphs)
    for rank, paragraph in enumerate(ours.ranked[:SHOWN], 1):
        print(f"{rank}. {paragraph}\n")
    for name, own in (("stock", stock), ("oarlock", ours)):
        print(
            f"{name:8} embeds {own.embedded_a_second:6.1f} texts a second, "
            f"and reranks {own.reranked_a_second:6.1f}"
        )


if __name__ == "__main__":
    main()
